"""What `gpu_check.py` runs. A stage that fails or takes too long does not stop the rest."""

import contextlib
import os
import platform
import signal
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from elasticrl.catalog import find_task
from elasticrl.config import load_config
from elasticrl.envs import EnvPool
from elasticrl.hardware.machine import available_cores
from elasticrl.reporting.sink import STEPS
from elasticrl.reporting.sinks.dashboard.machine import gpu_busy_share
from elasticrl.saved import load_agent
from tests.integration.lab import ROOT, Lab, Peer

SECONDS_IN_ALL = 460
SOLVED = 475
#: On a GPU the recipe's own sizes apply.
SMALL = ("actor_batch_size=8", "batch_size=8", "virtual_batch_size=8", "unroll_length=8")
SPEED_UPS = ("cuda_graph", "acting_stream", "tf32", "overlap_acting", "overlap_reducing")
GPU_TESTS = ("tests/kernels/test_gpu.py", "tests/training/test_gpu.py")


class Outcome(NamedTuple):
    title: str
    passed: bool
    seconds: float
    text: str


class Stage:
    """One try of something, in a folder of its own, until a deadline."""

    def __init__(self, lab: Lab, device: str, deadline: float) -> None:
        self.lab, self.device, self._deadline = lab, device, deadline

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def peer(self, name: str, config: str, *settings: str) -> Peer:
        always = (f"device={self.device}", "seed=1", "log_interval=0.5")
        return self.lab.peer(name, *always, *settings, config=config)

    def until_updates(self, peer: Peer, count: int, peers: int = 1) -> dict:
        """Its newest row, once it has applied so many more in a group of this size."""
        first = max((row["model_version"] for row in peer.rows()), default=0)
        return peer.until_row(
            lambda row: row["model_version"] >= first + count and row["num_peers"] == peers,
            f"{count} updates among {peers}",
            self.left,
        )


def tests(stage: Stage) -> str:
    files = [ROOT / each for each in GPU_TESTS]
    options = (
        "-q",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        "-rfE",
        f"--basetemp={stage.lab.folder}/t",
    )
    chosen = {"ELASTICRL_TEST_DEVICE": stage.device}
    run = stage.lab.start("pytest", "-m", "pytest", *options, *files, env=chosen)
    return run.wait(timeout=stage.left)


def cartpole(stage: Stage) -> str:
    peer = stage.peer("cartpole", "cartpole")
    peer.wait(timeout=stage.left)
    score = statistics.fmean(load_agent(stage.lab.checkpoint).evaluate(32, seed=1))
    said = f"Mean return {score:.1f} over 32 episodes, after {peer.rows()[-1][STEPS]:,.0f} steps."
    assert score >= SOLVED, said
    return said + _warnings(peer)


def group(stage: Stage) -> str:
    settings = (f"connect={stage.lab.hosted_broker()}", *SMALL, "num_actor_cpus=1", "audit=true")
    # A GPU makes many updates during one of the CPU's gradients.
    settings += ("num_threads=1", "checkpoint_interval=2", "max_gradient_lag=200")
    first = stage.peer("first", "nethack", *settings)
    stage.until_updates(first, 2)
    cpu = stage.peer("cpu", "nethack", *settings, "device=cpu")
    cpu.until_row(lambda row: row["local/env_train_steps"], "its gradient", stage.left)
    together = stage.until_updates(first, 3, peers=2)
    first.send(signal.SIGKILL)
    alone = stage.until_updates(cpu, 2)
    again = stage.peer("again", "nethack", *settings)
    last = again.until_row(lambda row: row["local/env_train_steps"], "its gradient", stage.left)
    assert len({row["run_id"] for row in (together, alone, last)}) == 1, "The run began again."
    assert together[STEPS] < alone[STEPS] < last[STEPS], "The run went back."
    cpu.stop(), again.stop()
    return (
        f"Together until {together[STEPS]:,.0f} steps, when the {stage.device} peer was killed. "
        f"The other went on to {alone[STEPS]:,.0f}, and a new one joined it."
    ) + _warnings(first, cpu, again)


def kernel(stage: Stage) -> str:
    if stage.device == "cpu" and not find_spec("elasticrl._vtrace"):
        return "Left out: elasticrl's C++ is not compiled for this Python."
    shapes = ["32 128 121", "80 32 18", *(["128 4096 121"] if stage.device == "cuda" else [])]
    options = f"--device {stage.device} --rounds 10 --shape {' --shape '.join(shapes)}".split()
    benchmark = stage.lab.start("kernel", ROOT / "tools/bench_kernel.py", *options)
    return benchmark.wait(timeout=stage.left)


def games(stage: Stage) -> str:
    config = load_config("nethack", None, list(SMALL) if stage.device == "cpu" else [])
    task, size, random = find_task(config), config.actor_batch_size, np.random.default_rng(0)
    workers, keys = max(1, available_cores() - 1), ("tty_chars", "tty_colors", "tty_cursor")
    with EnvPool(task.create_env, workers, size, 2, observation_keys=keys) as pool:

        def step(batch: int) -> object:
            return pool.step(batch, random.integers(task.actions.n, size=size))

        futures, ends = [pool.step(0), pool.step(1)], []
        while len(ends) < 20 or ends[-1] - ends[9] < 4:
            futures[batch := len(ends) % 2].arrays()
            futures[batch] = step(batch)
            ends.append(time.monotonic())
    return f"{(len(ends) - 10) * size / (ends[-1] - ends[9]):,.0f} steps/s, with random actions."


def speed(*settings: str) -> Callable[[Stage], str]:
    def measure(stage: Stage) -> str:
        sizes = SMALL if stage.device == "cpu" else ()
        peer = stage.peer("speed", "nethack", *sizes, *settings)
        first, busy = stage.until_updates(peer, 5), []
        while peer.rows()[-1]["time"] < first["time"] + 6 and peer.popen.poll() is None:
            time.sleep(0.5)
            if stage.device == "cuda":
                busy.append(gpu_busy_share(f"GPU-{torch.cuda.get_device_properties(0).uuid}"))
        last = stage.until_updates(peer, 1)
        assert "turned off" not in peer.stop(), "A speed-up turned itself off."
        said = f"{(last[STEPS] - first[STEPS]) / (last['time'] - first['time']):,.0f} steps/s"
        known = [each for each in busy if each is not None]
        use = f", with the GPU {statistics.fmean(known):.0%} busy" if known else ""
        return f"{said}{use}.{_warnings(peer)}"

    return measure


def check(device: str, report: Path) -> int:
    os.environ |= {"ELASTICRL_TOKEN": os.urandom(8).hex(), "WANDB_MODE": "offline"}
    end, outcomes = time.monotonic() + SECONDS_IN_ALL, []

    def run(title: str, work: Callable[[Stage], str], seconds: float) -> None:
        began = time.monotonic()
        with _lab() as lab:
            try:
                assert end - began > 10, "There was no time left for it."
                passed, text = True, work(Stage(lab, device, min(end, began + seconds)))
            except Exception:
                outputs = (f"{f.name}:\n{_tail(f)}" for f in sorted(lab.folder.glob("*.out")))
                passed, text = False, "\n".join([traceback.format_exc(-1)[-1500:], *outputs])
        outcomes.append(Outcome(title, passed, time.monotonic() - began, text.strip()))
        print(f"{title}: {'passed' if passed else 'FAILED'}", flush=True)
        report.write_text(_report(device, outcomes), encoding="utf-8")

    report.write_text(_report(device, outcomes), encoding="utf-8")
    run("The V-trace kernel", kernel, 45)
    run("NetHack with no model", games, 30)
    run("CDGPT5 with the defaults", speed(), 60)
    for setting in (*(f"{each}=false" for each in SPEED_UPS), "autocast=true"):
        run(f"CDGPT5 with {setting}", speed(setting), 60)
    with ThreadPoolExecutor(3) as pool:  # these measure nothing, so they may share the machine
        pool.submit(run, "The GPU tests", tests, SECONDS_IN_ALL)
        pool.submit(run, "CartPole is solved", cartpole, SECONDS_IN_ALL)
        pool.submit(run, f"CDGPT5 on {device} and cpu, with a kill", group, SECONDS_IN_ALL)
    print(f"The report is in {report}.")
    return int(not all(each.passed for each in outcomes))


@contextlib.contextmanager
def _lab() -> Iterator[Lab]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
        yield lab


def _tail(file: Path) -> str:
    return file.read_text(errors="replace")[-6000:]


def _warnings(*peers: Peer) -> str:
    """Among them is any speed-up that turned itself off."""
    lines = (line for peer in peers for line in peer.output.splitlines())
    return "".join(f"\n{line}" for line in lines if "WARNING" in line or " V-trace: " in line)


def _report(device: str, outcomes: list[Outcome]) -> str:
    where = torch.cuda.get_device_name(0) if device == "cuda" else "the CPU, as a rehearsal"
    failed = [each.title for each in outcomes if not each.passed]
    parts = [
        f"# elasticrl on {where}",
        f"{available_cores()} cores, {platform.platform()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, CUDA {torch.version.cuda}. elasticrl's C++ is "
        f"{'compiled' if find_spec('elasticrl._nethack') else 'absent, which slows NetHack'}.",
        f"Of {len(outcomes)} stages, {len(failed)} failed{': ' * bool(failed)}{'; '.join(failed)}.",
    ]
    for title, passed, seconds, text in outcomes:
        parts.append(f"## {title}: {'passed' if passed else 'FAILED'}, in {seconds:.0f} s")
        parts.append(f"```\n{text}\n```")
    return "\n\n".join(parts) + "\n"
