"""`savedir` as a URL."""

import shutil
import signal
import threading
import time
import uuid

import pytest

import elasticrl
from elasticrl.cli import main
from elasticrl.errors import StorageError, UserError
from elasticrl.files import as_path
from elasticrl.reporting.sink import STEPS
from elasticrl.run.fencing import write_fenced
from elasticrl.run.folder import load_newest, read_checkpoint, read_header
from elasticrl.run.format import progress_of
from tests.integration.lab import Process, wait_for
from tests.training.object_store import object_store
from tests.training.test_checkpoints import write

pytest.importorskip("upath")


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("needs MinIO's server on the PATH: conda-forge has it, as minio-server")
    with (
        object_store(tmp_path_factory.mktemp("minio")) as (proxy, variables),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        as_path("s3://bucket").fs.mkdir("bucket")
        yield proxy


@pytest.fixture
def s3(proxy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proxy.faults.clear()
    proxy.passes_over_conditions = False
    return as_path(f"s3://bucket/{uuid.uuid4().hex}")


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "memory"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    is_s3 = request.param == "s3"
    return request.getfixturevalue("s3") if is_s3 else as_path(f"memory://{uuid.uuid4().hex}/a")


def test_a_run_is_saved_resumed_and_read_there(folder, tmp_path, capsys):
    savedir = f"{folder}/run"
    elasticrl.train("debug", savedir=savedir, total_steps=320, local_name="same")
    shutil.rmtree(tmp_path / "runs")  # as on another machine
    run = elasticrl.train("debug", savedir=savedir, total_steps=640, local_name="same")
    assert [row["local/env_train_steps"] for row in run.metrics][-1] == 320
    assert [row[STEPS] for row in elasticrl.load_run(savedir).metrics if row[STEPS] % 320 == 0] == [
        320,
        640,
    ]
    assert [str(each.savedir) for each in elasticrl.load_runs(str(folder))] == [savedir]
    for command in (["eval", savedir, "-n", "2"], ["eval", "latest", "-n", "2"], ["plot", savedir]):
        assert main(command) == 0
    assert main(["table", str(folder)]) == 0
    assert "640" in capsys.readouterr().out
    assert not list(tmp_path.rglob("*.tar"))

    (folder / "run/checkpoint.tar").write_bytes(b"junk")
    assert load_newest(folder / "run", repair=True)["path"].name != "checkpoint.tar"
    assert any(".damaged" in each.name for each in (folder / "run").iterdir())


def test_a_writer_that_froze_after_looking_cannot_replace_a_newer_object(folder):
    path = folder / "checkpoint.tar"
    for stale in (1, 3):  # before there is an object, and when there is one
        assert not write(path, stale, after_looking=lambda stale=stale: write(path, stale + 1))
        assert path.read_bytes() == b"%d" % (stale + 1)


@pytest.mark.slow
def test_the_newest_of_many_simultaneous_writers_wins(s3):
    path = s3 / "checkpoint.tar"
    for newest in range(6, 30, 6):
        writers = [threading.Thread(target=write, args=(path, newest - n)) for n in range(6)]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        assert path.read_bytes() == b"%d" % newest


@pytest.mark.slow
@pytest.mark.parametrize(
    "faults",
    [
        ["drop"] * 3,
        ["lose the answer"],
        [(503, "SlowDown")] * 2,
        [(409, "ConditionalRequestConflict")],
    ],
)
def test_a_spoiled_write_is_made_again_and_counts_once(s3, proxy, faults):
    path = s3 / "checkpoint.tar"
    proxy.target = "PUT", "checkpoint.tar"
    proxy.faults.extend(faults)
    assert write_fenced(path, b"whole", path.exists)
    assert (path.read_bytes(), len(proxy.faults)) == (b"whole", 0)


@pytest.mark.slow
def test_stores_that_will_not_do_are_refused(s3, proxy):
    with pytest.raises(UserError, match=r"s3://absent/run"):
        elasticrl.train("debug", savedir="s3://absent/run")
    proxy.passes_over_conditions = True
    with pytest.raises(UserError, match="passes over If-Match"):
        elasticrl.train("debug", savedir=str(s3))


@pytest.mark.slow
def test_a_store_that_is_down_at_the_end_loses_nothing(s3, proxy, monkeypatch):
    def go_down(row):
        if row[STEPS] == 320:
            proxy.target = "", ""
            proxy.faults.extend(["drop"] * 10**5)

    settings = {"savedir": str(s3), "total_steps": 640, "log_interval_steps": 320}
    monkeypatch.setattr("elasticrl.run.retrying.PATIENCE", 1)
    with pytest.raises(StorageError, match="All 640 steps are in"):
        elasticrl.train("debug", callback=go_down, **settings)
    proxy.faults.clear()
    assert not elasticrl.train("debug", callback=pytest.fail, **settings).changes
    assert progress_of(read_checkpoint(s3)).steps == 640


@pytest.mark.slow
def test_credentials_that_cannot_be_refreshed_for_a_while(s3, monkeypatch):
    from aiobotocore.credentials import AioCredentials
    from botocore.exceptions import CredentialRetrievalError

    frozen, back_at, failures = AioCredentials.get_frozen_credentials, [0], []

    async def refreshed(credentials):
        if time.monotonic() < back_at[0]:
            failures.append(CredentialRetrievalError(provider="a process", error_msg="it is away"))
            raise failures[-1]
        return await frozen(credentials)

    monkeypatch.setattr(AioCredentials, "get_frozen_credentials", refreshed)
    elasticrl.train(
        "debug",
        savedir=str(s3),
        total_steps=320,
        callback=lambda _: back_at.insert(0, time.monotonic() + 2),
        log_interval=1000,
    )
    assert failures and progress_of(read_checkpoint(s3)).steps == 320


def test_names_with_brackets_are_no_patterns(folder):
    grid = "train -cn debug total_steps=96 checkpoint_interval=1e-9 checkpoint_history_keep=1"
    for name in ("addons=[rnd]", "addons=r"):
        settings = "checkpoint_history_interval=1e-9", f"savedir='{folder}/{name}'"
        assert main([*grid.split(), *settings]) == 0
        assert len([each for each in (folder / name).iterdir() if "_v" in each.name]) == 1
    assert [row["runs"] for row in elasticrl.load_runs(str(folder)).table("total_loss")] == [2]


@pytest.mark.slow
def test_peers_with_nothing_else_in_common_go_on_through_faults_and_a_kill(s3, proxy, lab):
    settings = [
        "-cn",
        "debug",
        f"savedir={s3}",
        f"connect={lab.hosted_broker()}",
        "peer_timeout=30",
    ]
    settings += ["env.name=tests.toys:Drowsy-v0", "checkpoint_interval=0.5"]
    settings += ["eval_interval=3000", "eval_episodes=2"]

    def start(name, total):
        (home := lab.folder / name).mkdir()
        lab._started.append(
            Process(home, name, ["-m", "elasticrl.experiment", *settings, f"total_steps={total}"])
        )
        return lab._started[-1]

    seen = [0]

    def has_passed(steps):
        seen.append(
            progress_of(header).steps if (header := read_header(s3 / "checkpoint.tar")) else 0
        )
        return seen[-1] > steps

    ant = start("ant", 1e9)
    ant.until(lambda: has_passed(0), "a checkpoint")
    bee = start("bee", 1e9)
    bee.until_said("peers 2")
    proxy.target = "", "checkpoint"
    proxy.faults.extend(["drop", None, (500, "InternalError"), "lose the answer", None] * 4)
    wait_for(lambda: has_passed(seen[1]) and not proxy.faults, "the faults to be used up")
    ant.send(signal.SIGKILL)
    steps = seen[-1]
    bee.until(lambda: has_passed(steps + 1000), "the follower to save")
    bee.stop()
    total = progress_of(read_checkpoint(s3)).steps // 3000 * 3000 + 6000
    assert "Resumed" in start("cat", total).wait()
    assert seen == sorted(seen)
    run = elasticrl.load_run(str(s3))
    assert [each["steps"] // 3000 for each in run.evaluations] == list(range(1, total // 3000 + 1))
    assert run.metrics[-1][STEPS] >= total
