import logging
import os
import subprocess
import sys
import time

import pytest

from elasticrl.reporting.sink import PeerStatus
from elasticrl.reporting.sinks.dashboard.layout import draw
from elasticrl.reporting.sinks.dashboard.machine import Gpu, Meter, Usage, gpu_busy_share
from elasticrl.reporting.sinks.dashboard.scene import Event, Scene, Trend
from elasticrl.reporting.text import compact, printable
from tests.reporting.rows import FLAGS, life, row

ODD_NAME = "[red]\x1b[2J\n迷宮"


def scene_of(*rows, members=()):
    scene = Scene(FLAGS)
    for each in rows:
        scene.take_in(each)
    scene.members = members
    return scene


def screen(scene):
    """With runs of spaces as one."""
    return "\n".join(" ".join(line.plain.split()) for line in draw(scene, 80, 23))


def crowded_scene():
    statistics = {f"{kind}{n}": -1.2345e-7 for kind in ("env/depth", "loss") for n in range(30)}
    members = [PeerStatus(f"{ODD_NAME}{n}" * 9, n == 70, 1e9) for n in range(100)]
    scene = scene_of(*life(0, 5000, **statistics, **{f"env/{ODD_NAME}": 1}), members=members)
    scene.usage = Usage(127.5, 128, 2**40, Gpu(1.0, 130 * 2**30, 140 * 2**30))
    scene.events.extend(Event(0, logging.WARNING, f"{n} {ODD_NAME}" * 30) for n in range(20))
    return scene


def test_it_shows_the_run():
    statistics = {"policy_loss": 0.25, "mean_policy_lag": 1.5, "approx_kl": 0.02, "env/depth": 3}
    members = [PeerStatus("ant", False, 40.0), PeerStatus("bee", True, None)]
    scene = scene_of(*life(0, 4000, **statistics), row(4100), members=members)
    scene.usage = Usage(1.5, 4, 2**31, Gpu(0.9, 2**33, 80 * 2**30))
    scene.events.append(Event(0, logging.INFO, "bee joined"))
    text = screen(scene)
    for part in (
        "dungeon/trial CartPole-v1",
        "4100 of 10k steps (41.0%) 100 steps/s 59 s left",
        "Return 410",
        "policy loss 0.25",  # though the newest row has no sample of it
        "policy lag 1.5",
        "approx kl 0.02",
        "depth 3",
        "75%",
        "bee leader CPU 1.5 of 4 cores",
        "ant this peer 40 steps/s memory 2.00 GiB",
        "GPU 90% 8/80 GiB",
        "bee joined",
    ):
        assert part in text


def test_the_sparkline_follows_the_return():
    returns = enumerate([0, 0, 5, 10, 10])
    lines = draw(scene_of(*(row(n, mean_episode_return=x) for n, x in returns)), 80, 23)
    assert [line.plain[10:15] for line in lines[3:6]] == ["   ██", "  ▅██", "▁▁███"]


def test_a_run_without_episodes_shows_what_it_has():
    assert "none yet" in screen(scene_of(row(0, mean_episode_return=None)))
    cloning = row(100, mean_episode_return=None, action_accuracy=0.5, policy_loss=float("nan"))
    assert "Action accuracy 0.5" in screen(scene_of(cloning))


@pytest.mark.parametrize("size", [(80, 23), (200, 60), (60, 15), (20, 5), (1, 1)])
def test_a_crowded_scene_fits_and_holds_no_control_characters(size):
    lines = draw(crowded_scene(), *size)
    assert 0 < len(lines) <= size[1]
    assert max(line.cell_len for line in lines) <= size[0]
    assert all(line.plain.isprintable() for line in lines)


def test_a_crowded_scene_keeps_every_section_on_80_by_24():
    text = screen(crowded_scene())
    for part in (r"[red]\x1b[2J\n迷宮70", "and 98 more", "GPU 100% 130/140 GiB", "19 [red]"):
        assert part in text


def test_a_trend_keeps_the_shape_of_a_long_series_in_bounded_memory():
    trend = Trend()
    for value in range(16 * Trend.MOST_POINTS):
        trend.add(value)
    assert trend.means(2) == [4 * Trend.MOST_POINTS - 0.5, 12 * Trend.MOST_POINTS - 0.5]
    assert len(trend.means(10**9)) == Trend.MOST_POINTS


def test_numbers_and_names():
    values = (0, 0.00123, 0.5, -1234.4, 12_345, 2.5e6, 1e9, 1e30)
    assert " ".join(map(compact, values)) == "0 0.0012 0.5 -1234 12.35k 2.5M 1B 1e+30"
    assert printable("a é\x07\x9b\u202e\udc80") == r"a é\x07\x9b\u202e\udc80"


def test_the_meter_counts_the_work_of_child_processes():
    meter, start = Meter(), time.monotonic()
    work = "import time\nwhile time.process_time() < 0.3: pass"
    subprocess.run([sys.executable, "-c", work], check=True)
    elapsed = time.monotonic() - start
    usage = meter.read()
    assert usage.busy_cores * elapsed > 0.1
    assert usage.memory_bytes > 2**20


@pytest.mark.parametrize(("answer", "share"), [("87", 0.87), ("[N/A]", None)])
def test_gpu_use_comes_from_nvidia_smi(tmp_path, monkeypatch, answer, share):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{answer}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert gpu_busy_share("GPU-0") == share
