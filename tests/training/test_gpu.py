"""The trainer on a real GPU."""

import statistics

import pytest
import torch

from elasticrl.saved import load_agent

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "settings", ["", "autocast=true", "compile=true", "algorithm=ppo", "overlap_acting=true"]
)
def test_a_memory_task_is_learned_on_the_gpu_and_played_on_the_cpu(solo, settings):
    sizes = ("actor_batch_size=16", "batch_size=16", "virtual_batch_size=16", "unroll_length=4")
    task = ("env.name=tests.toys:Recall-v0", "use_lstm=true", "adam_learning_rate=0.01")
    solo.train("device=cuda", "total_steps=16000", *sizes, *task, *settings.split())
    assert statistics.fmean(load_agent(solo.checkpoint).evaluate(100, seed=1)) > 0.9


def test_a_gpu_and_a_cpu_share_a_group(lab):
    settings = (f"connect={lab.broker().address}", "min_peers=2", "total_steps=20000")
    for peer in [lab.peer(device, *settings, f"device={device}") for device in ("cuda", "cpu")]:
        assert "Finished" in peer.wait()
