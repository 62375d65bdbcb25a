import pytest
import torch

import elasticrl
from elasticrl.cli import main
from elasticrl.config import load_config
from elasticrl.run.folder import read_checkpoint


@pytest.fixture
def parent(solo):
    solo.train("total_steps=320", "entity='1.10 \\${no}'", "tasks=[{label:'no'}]")
    return solo


def fork(parent, *arguments, folder="child"):
    return main(["fork", str(parent.savedir), folder, *arguments])


def test_a_fork_keeps_the_state_and_is_another_run(parent, tmp_path):
    before = parent.checkpoint.read_bytes()
    assert fork(parent, "adam_learning_rate=1e-5", "total_steps=640", "--no-train") == 0
    old, new = parent.state(), read_checkpoint(tmp_path / "child")["learner_state"]
    torch.testing.assert_close(new["model"], old["model"], rtol=0, atol=0)
    torch.testing.assert_close(new["optimizer"]["state"], old["optimizer"]["state"], rtol=0, atol=0)
    assert new["global_stats"] == old["global_stats"]
    assert new["progress"]["run_id"] != old["progress"]["run_id"]
    config = load_config("child/config.yaml")
    assert (config.entity, config.tasks, config.group) == (
        "1.10 ${no}",
        [{"label": "no"}],
        "child",
    )

    elasticrl.train("child/config.yaml")
    child = elasticrl.load_run("child")
    assert child.metrics[-1]["global/optimizer_steps"] == 20
    assert child.metrics[-1]["global/learning_rate"] == pytest.approx(1e-5)
    assert child.parent == {
        "checkpoint": str(parent.checkpoint),
        "run_id": old["progress"]["run_id"],
        "version": 10,
        "steps": 320,
    }
    assert parent.checkpoint.read_bytes() == before
    assert elasticrl.load_run(parent.savedir).parent is None


@pytest.mark.slow
def test_the_command_trains_and_resumes(parent, lab):
    assert "Finished: 640" in lab.cli("fork", "latest", "child", "total_steps=640")
    for source, steps in (("latest", 960), ("run", 1280)):
        said = lab.cli("fork", source, "child", f"total_steps={steps}")
        assert f"at {steps - 320} steps" in said and f"Finished: {steps:,}" in said


def test_a_second_call_corrects_the_settings_if_they_fit(parent):
    for settings, status in (("total_steps=640", 0), ("total_steps=999", 0), ("hidden_size=5", 2)):
        assert fork(parent, settings, "--no-train") == status
    config = load_config("child/config.yaml")
    assert config.total_steps == 999 and config.hidden_size != 5


def test_it_starts_no_threads_that_a_slurm_job_would_lose(parent):
    torch.set_num_threads(2)
    assert fork(parent, "total_steps=640", "--no-train") == 0
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize(
    ("arguments", "folder", "message"),
    [
        ([], "child", "Give it a total_steps above"),
        (["total_steps=640", "hidden_size=5"], "child", "does not fit"),
        (["entropy_cots=1"], "child", "Did you mean"),
        (["savedir=other"], "child", "leave savedir out"),
        (["total_steps=640"], "run", "holds another run"),
    ],
)
def test_a_mistake_leaves_nothing_behind(parent, tmp_path, capsys, arguments, folder, message):
    assert fork(parent, *arguments, "--no-train", folder=folder) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "child").exists()
