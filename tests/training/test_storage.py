"""Storage that fails, is slow, is deleted, or is not shared."""

import errno
import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest

import elasticrl
from elasticrl.config import load_config
from elasticrl.config.stored import lease_folder
from elasticrl.errors import StorageError, UserError
from elasticrl.files import Spool
from elasticrl.reporting.sink import STEPS
from elasticrl.run import leases, retrying
from elasticrl.run.folder import load_newest, read_checkpoint, read_header
from elasticrl.run.format import progress_of
from tests.integration.lab import wait_for

ENDLESS = ("env.name=tests.toys:Drowsy-v0", "total_steps=1e9", "peer_timeout=30")


def saved(path):
    return progress_of(read_checkpoint(path))


def fail_reads(monkeypatch, numbers):
    """These reads of `checkpoint.tar` give EIO. Returns a list with an entry for each read."""
    reads, real_open = [], Path.open

    class Shaky:
        def __init__(self, file):
            self.file = file

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def __getattr__(self, name):
            def read(*arguments):
                reads.append(name)
                if len(reads) in numbers:
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                return getattr(self.file, name)(*arguments)

            return read if name.startswith("read") else getattr(self.file, name)

    def shaky_open(path, *arguments, **options):
        file = real_open(path, *arguments, **options)
        return Shaky(file) if path.name == "checkpoint.tar" else file

    monkeypatch.setattr(Path, "open", shaky_open)
    monkeypatch.setattr(retrying, "LONGEST_PAUSE", 0.001)
    return reads


def test_an_io_error_at_any_point_of_a_read_is_no_damage(solo, monkeypatch):
    solo.train("total_steps=320")
    failing = set()
    reads = fail_reads(monkeypatch, failing)
    load_newest(solo.savedir)
    count = len(reads)
    assert count > 50
    for number in (*range(1, 8), *range(8, count, 9)):
        reads.clear(), failing.clear(), failing.add(number)
        checkpoint = load_newest(solo.savedir)
        assert (checkpoint["path"], progress_of(checkpoint).version) == (solo.checkpoint, 10)
        assert len(reads) > count
        reads.clear()
        assert read_header(solo.checkpoint)
    assert not list(solo.savedir.glob("*.damaged*"))


def test_a_checkpoint_that_stays_unreadable_is_neither_replaced_nor_passed_over(solo, monkeypatch):
    solo.train("total_steps=320")
    before = solo.checkpoint.read_bytes()
    with monkeypatch.context() as patch:
        fail_reads(patch, range(10**6))
        patch.setattr(retrying, "PATIENCE", 0.01)
        for attempt in (
            lambda: read_header(solo.checkpoint),
            lambda: solo.train("total_steps=640"),
        ):
            with pytest.raises(StorageError, match="Input/output error") as caught:
                attempt()
    assert caught.value.exit_status == 1
    assert solo.checkpoint.read_bytes() == before


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_stale_handle_on_a_save_is_waited_out(solo, monkeypatch, call):
    real, failed = getattr(os, call), []

    def stale(*arguments):
        failed.append(call)
        if len(failed) % 3:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(*arguments)

    monkeypatch.setattr(os, call, stale)
    solo.train("total_steps=320")
    assert saved(solo.checkpoint).steps == 320 and len(failed) > 3


def test_training_goes_on_during_a_write_and_the_last_save_does_not_wait_for_it(solo, monkeypatch):
    real, released, held = os.fsync, threading.Event(), []

    def stuck(descriptor):
        if threading.current_thread().name == "writer":
            held.append(descriptor)
            while not (read_header(solo.checkpoint) or released.wait(0.05)):
                pass
        real(descriptor)

    monkeypatch.setattr(os, "fsync", stuck)
    try:
        elasticrl.train(
            "debug",
            savedir=solo.savedir,
            total_steps=1e9,
            log_interval=0.01,
            callback=lambda row: bool(held) and row["model_version"] > 50,
        )
    finally:
        released.set()
    assert saved(solo.checkpoint).version > 50


def test_a_snapshot_is_the_same_in_memory_and_in_a_file():
    data = os.urandom(5 << 20)
    for guess in (0, 20 << 20):
        spool = Spool.of(lambda file: file.write(data), guess)
        assert (b"".join(spool.pieces()), spool.read(7, 3)) == (data, data[7:10])


def test_a_deleted_folder_is_made_again(lab):
    peer = lab.peer("peer", *ENDLESS)
    peer.until(lab.checkpoint.exists, "a checkpoint")
    lab.savedir.rename(lab.folder / "gone")
    peer.until(lab.checkpoint.exists, "another, long before checkpoint_interval")
    assert elasticrl.load_run(lab.savedir).config.env.name == "tests.toys:Drowsy-v0"
    lab.savedir.rename(lab.folder / "gone too")
    peer.stop()
    assert saved(lab.checkpoint).steps == peer.rows()[-1][STEPS]


def test_a_folder_has_one_live_run_and_a_dead_one_blocks_nothing(lab):
    first = lab.peer("first", *ENDLESS, "group=one")
    first.until(lab.checkpoint.exists, "a checkpoint")
    said = lab.peer("second", *ENDLESS, "group=two").wait(status=2)
    assert "Another run is using" in said and "'elasticrl/one'" in said
    for settings in (["group=one"], ["group=two", "connect=127.0.0.1:1"]):
        with pytest.raises(UserError, match="Another run is using"):
            lease_folder(load_config("debug", None, [f"savedir={lab.savedir}", *settings]))
    first.send(signal.SIGKILL)
    first.popen.wait()
    lease_folder(load_config("debug", None, [f"savedir={lab.savedir}", "group=two"])).close()
    assert not list(lab.savedir.glob(".live/*.json"))


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_peer_on_another_machine_is_known_by_its_renewals(tmp_path, monkeypatch, is_alive):
    monkeypatch.setattr(leases, "RENEWAL", 0.05 if not is_alive else 0.5)
    config = load_config("debug", None, [f"savedir={tmp_path}"])
    with monkeypatch.context() as patch:
        patch.setattr(leases, "_machine", lambda: "elsewhere")
        remote = lease_folder(config)
    if is_alive:
        with pytest.raises(UserError, match="Another run is using"):
            lease_folder(config)
        remote.close()
        return
    (file,) = tmp_path.glob(".live/*.json")
    left_behind = json.loads(file.read_text()) | {"renewed": time.time()}
    remote.close()
    file.parent.mkdir()
    file.write_text(json.dumps(left_behind))
    lease_folder(config).close()
    assert not file.exists()


def test_a_resumed_peer_is_provisional_only_beside_one_that_began_from_nothing(tmp_path):
    config = load_config("debug", None, [f"savedir={tmp_path}", "connect=127.0.0.1:1"])
    peers = [lease_folder(config, is_resumed=each) for each in (True, True, False, True)]
    for peer in peers:
        peer.close()
    assert [peer.provisional_seconds > 0 for peer in peers] == [False, False, True, True]


def test_with_a_disk_each_the_trained_run_goes_on_and_every_disk_has_it(lab, solo):
    disks = {name: lab.folder / name for name in ("empty", "holder", "other")}
    for name in ("holder", "other"):
        solo.train(*ENDLESS, "total_steps=64", f"savedir={disks[name]}")
    trained = saved(disks["holder"])
    settings = (*ENDLESS, f"connect={lab.hosted_broker()}", "checkpoint_interval=0.2", "audit=true")
    empty = lab.peer("empty", *settings, savedir=disks["empty"])
    empty.until_row(lambda row: row[STEPS] > 5 * trained.steps, "more steps than the checkpoint's")
    fresh = wait_for(lambda: read_header(disks["empty"] / "checkpoint.tar"), "its own checkpoint")
    holder = lab.peer("holder", *settings, savedir=disks["holder"])
    # As a member, it may write a row of its own run before the other's state arrives.
    empty.until_row(lambda row: row["run_id"] == trained.run_id, "the trained run")
    for peer in (empty, holder):
        assert peer.until_training(peers=2)["run_id"] == trained.run_id
    assert "never merge" in lab.peer("other", *settings, savedir=disks["other"]).wait(status=2)

    version = empty.until_training(peers=2)["model_version"]
    for name in ("empty", "holder"):
        wait_for(lambda name=name: saved(disks[name]).version > version, f"a copy on {name}'s disk")
        assert saved(disks[name]).run_id == trained.run_id
    assert (disks["empty"] / f"checkpoint.tar.displaced-{progress_of(fresh).run_id}").exists()
    empty.stop()
    assert saved(disks["empty"]).steps == empty.rows()[-1][STEPS]
