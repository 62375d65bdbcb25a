"""The trainer on a real GPU."""

import statistics

import pytest
import torch

from elasticrl.saved import load_agent

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "autocast=true",
        "compile=true",
        "algorithm=ppo",
        "overlap_acting=true",
        "first_ready=true num_actor_cpus=2",
    ],
)
def test_a_memory_task_is_learned_on_the_gpu_and_played_on_the_cpu(solo, settings):
    sizes = ("actor_batch_size=16", "batch_size=16", "virtual_batch_size=16", "unroll_length=4")
    task = ("env.name=tests.toys:Recall-v0", "use_lstm=true", "adam_learning_rate=0.01")
    solo.train("device=cuda", "total_steps=16000", *sizes, *task, *settings.split())
    assert statistics.fmean(load_agent(solo.checkpoint).evaluate(100, seed=1)) > 0.9


@pytest.mark.parametrize(
    "settings",
    [
        "env.name=score model=CDGPT5",
        "env.name=score model=HierarchicalTransformerLSTM autocast=true",
        "env.name=ALE/Pong-v5 model=auto",
    ],
)
def test_the_large_models_train_and_resume(solo, settings):
    for steps in (64, 128):
        last = solo.train("device=cuda", f"total_steps={steps}", *settings.split())[-1]
        assert last["model_version"] == steps // 32
        assert last["global/dropped_non_finite_gradients"] == 0


def test_a_gpu_and_a_cpu_learn_together(lab):
    settings = (f"connect={lab.broker().address}", "min_peers=2")
    peers = [
        lab.peer(name, *settings, f"device={name}", config="cartpole") for name in ("cuda", "cpu")
    ]
    assert "arithmetic differs" in "".join(peer.wait() for peer in peers)
    assert all(peer.rows()[-1]["local/env_train_steps"] for peer in peers)
    assert statistics.fmean(load_agent(lab.checkpoint).evaluate(32, seed=1)) >= 475
