"""Saved progress never goes back."""

import errno
import os
import pathlib
import shutil
import threading

import pytest
import torch

from elasticrl.config import load_config
from elasticrl.errors import UserError
from elasticrl.run import folder as checkpoints
from elasticrl.run.fencing import write_fenced
from elasticrl.run.folder import read_checkpoint
from elasticrl.run.history import history_files
from elasticrl.run.writer import Writer
from elasticrl.training import launch
from tests.shared_data import reference
from tests.toys import Toy

OFTEN = ("checkpoint_interval=1e-6", "checkpoint_history_interval=1e-9", "total_steps=320")


@pytest.fixture(autouse=True)
def a_disk_that_keeps_up(monkeypatch):
    """So that every state that is due gets written."""
    submit = Writer.submit
    monkeypatch.setattr(Writer, "submit", lambda self, *job: (submit(self, *job), self.drain()))


def flip_a_byte_of_the_weights(path):
    weights = read_checkpoint(path)["learner_state"]["model"]["policy.weight"]
    data = bytearray(path.read_bytes())
    data[data.index(weights.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def test_a_resume_restores_every_field(solo):
    solo.train("total_steps=320")
    before = solo.state()
    rows = solo.train("total_steps=352", "adam_learning_rate=0")
    after = solo.state()
    assert rows[-1]["global/env_train_steps"] == 352
    assert after["model_version"] == 11
    assert after["optimizer"]["state"][0]["step"] == 11
    assert after["num_previous_leaders"] == 2
    assert after["train_time"] >= before["train_time"] > 0
    assert after["global_stats"]["mean_square_discounted_running_reward"]["n"] == 352
    assert after["progress"]["run_id"] == before["progress"]["run_id"]
    torch.testing.assert_close(after["model"], before["model"], atol=0, rtol=0)


def test_a_changed_setting_is_logged_and_a_changed_shape_is_refused(solo, capsys):
    solo.train("total_steps=32")
    solo.train("total_steps=64", "entropy_cost=0.5")
    assert "entropy_cost was 0.001 and is 0.5" in capsys.readouterr().err
    saved = solo.checkpoint.read_bytes()
    with pytest.raises(UserError, match=r"does not fit.*hidden_size was 16 and is 8"):
        solo.train("hidden_size=8")
    assert solo.checkpoint.read_bytes() == saved


def test_a_finished_run_says_so(solo, capsys):
    solo.train("total_steps=32")
    assert solo.train("total_steps=32") == []
    assert "already finished" in capsys.readouterr().err


def test_it_has_hihacks_keys(solo):
    solo.train("total_steps=32")
    theirs = reference("checkpoint_layout")["checkpoint"]
    ours = torch.load(solo.checkpoint, weights_only=True)
    assert ours["format"] == 1
    assert set(theirs["learner_state"]) <= set(ours["learner_state"])
    assert set(theirs["flags"]) <= set(load_config().to_flags())


def test_history_is_pruned(solo):
    solo.train(*OFTEN, "checkpoint_history_keep=3")
    names = [path.name for path in history_files(solo.savedir)]
    assert names == ["checkpoint_v8.tar", "checkpoint_v9.tar", "checkpoint_v10.tar"]


class AsLongAsTheFileSays(Toy):
    def advance(self, action):
        return 1.0, self.t == int(pathlib.Path("length").read_text())


def test_the_best_score_outlives_a_restart(solo):
    task = (f"env.name={__name__}:AsLongAsTheFileSays", "log_interval=1000")
    best = solo.savedir / "best_checkpoint.tar"
    for steps, length, record in ((64, 6, 6), (128, 3, 6), (192, 7, 7)):
        pathlib.Path("length").write_text(str(length))
        solo.train(*task, f"total_steps={steps}")
        assert read_checkpoint(best)["learner_state"]["best"] == {"mean_episode_return": record}
    assert (solo.savedir / "best_msdrr_checkpoint.tar").exists()


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte_of_the_weights,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:3000]),
        lambda path: torch.save([1, 2], path),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_newest_good_one_used(solo, damage):
    solo.train(*OFTEN)
    for best in solo.savedir.glob("best_*"):
        best.unlink()
    damage(solo.checkpoint)
    damage(solo.savedir / "checkpoint_v10.tar")
    damaged = solo.checkpoint.read_bytes()
    path = checkpoints.load_newest(solo.savedir, repair=True)["path"]
    assert path.name == "checkpoint_v9.tar"
    assert [kept.read_bytes() for kept in solo.savedir.glob("*.damaged*")] == [damaged]


def test_damage_to_the_header_alone_is_seen_without_reading_the_tensors(solo):
    solo.train("total_steps=32")
    run_id = solo.state()["progress"]["run_id"].encode()
    solo.checkpoint.write_bytes(solo.checkpoint.read_bytes().replace(run_id, b"x" * len(run_id)))
    assert checkpoints.read_header(solo.checkpoint) is None


def test_with_no_good_checkpoint_the_peer_stops_every_time(solo):
    solo.savedir.mkdir()
    solo.checkpoint.write_bytes(b"junk")
    for _ in range(2):
        with pytest.raises(UserError, match=r"No checkpoint in .* is whole"):
            solo.train()
    assert solo.checkpoint.read_bytes() == b"junk"


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"learner_state": {"model": Payload()}, "flags": {}}, tmp_path / "checkpoint.tar")
    with pytest.raises(UserError, match="never loaded"):
        read_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path):
    torch.save({"format": 2}, tmp_path / "checkpoint.tar")
    with pytest.raises(UserError, match="Upgrade elasticrl"):
        checkpoints.load_newest(tmp_path)


def write(path, version, after_looking=lambda: None):
    def is_superseded():
        verdict = path.exists() and int(path.read_bytes()) >= version
        after_looking()
        return verdict

    return write_fenced(path, b"%d" % version, is_superseded)


def test_a_writer_that_froze_after_looking_cannot_replace_a_newer_file(tmp_path):
    path = tmp_path / "checkpoint.tar"
    assert not write(path, 1, after_looking=lambda: write(path, 2))
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"2")]


def test_the_newest_of_many_simultaneous_writers_wins(tmp_path):
    path = tmp_path / "checkpoint.tar"
    for newest in range(8, 80, 8):
        writers = [threading.Thread(target=write, args=(path, newest - n)) for n in range(8)]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        assert path.read_bytes() == b"%d" % newest


def test_a_stale_peer_leaves_a_newer_checkpoint_alone(solo, monkeypatch):
    solo.train(*OFTEN)
    newest, old = solo.checkpoint.read_bytes(), solo.savedir / "checkpoint_v6.tar"
    old.replace(solo.checkpoint)
    monkeypatch.setattr(launch, "announce_savedir", lambda *_: solo.checkpoint.write_bytes(newest))
    solo.train("total_steps=256")
    assert solo.checkpoint.read_bytes() == newest


def test_another_run_in_the_same_folder_is_not_overwritten(solo, monkeypatch):
    solo.train("total_steps=32")
    theirs = solo.checkpoint.read_bytes()
    shutil.rmtree(solo.savedir)
    monkeypatch.setattr(launch, "announce_savedir", lambda *_: solo.checkpoint.write_bytes(theirs))
    with pytest.raises(UserError, match="Another run is saving"):
        solo.train("total_steps=64", "local_name=second", "seed=2")
    assert solo.checkpoint.read_bytes() == theirs
    assert read_checkpoint(solo.savedir / "peers/second")["learner_state"]["model_version"] == 1


def test_a_run_that_came_and_went_while_a_peer_was_starting_is_resumed(solo, monkeypatch):
    solo.train("total_steps=320")
    answers = iter([None, checkpoints.load_newest(solo.savedir)])
    monkeypatch.setattr("elasticrl.training.launch.load_newest", lambda *_, **__: next(answers))
    assert solo.train("total_steps=352")[-1]["local/env_train_steps"] == 32


def test_a_full_disk_is_named_and_loses_nothing_saved(solo, monkeypatch, capsys):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    solo.train("total_steps=32")
    saved = solo.checkpoint.read_bytes()
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(UserError, match=r"No space left on device.*Free some space"):
        solo.train(*OFTEN)
    assert "Training goes on" in capsys.readouterr().err
    assert solo.checkpoint.read_bytes() == saved
    assert not list(pathlib.Path(solo.savedir).glob("*.tmp.*"))
