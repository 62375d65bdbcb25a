"""Starts our own trainer, and reads from its config what work it does."""

import sys
from collections.abc import Sequence

from elasticrl.config.loading import load_config

from .job import Job
from .measure import Command

METRICS = "run/peers/first/metrics.jsonl"
#: A row for every update would slow a trainer whose updates are this small and its model light.
MOST_SAMPLES_OF_A_QUICK_UPDATE = 4096


def work_of(config_name: str, overrides: Sequence[str] = ()) -> Job:
    config = load_config(config_name, None, overrides)
    return Job(
        env=config.env.name,
        envs=config.actor_batch_size * config.num_actor_batches,
        unroll=config.unroll_length,
        batch=config.unroll_length * max(config.batch_size, config.virtual_batch_size),
        hidden=[config.hidden_size] * config.hidden_layers,
        separate_baseline=config.separate_baseline,
        flags=config.to_flags(),
    )


def peer(config_name: str, overrides: Sequence[str], name: str = "first") -> Command:
    words = [sys.executable, "-m", "elasticrl.experiment", "--config-name", config_name]
    return Command([*words, "device=cpu", "savedir=run", f"local_name={name}", *overrides])


def for_a_rate(work: Job) -> list[str]:
    """Overrides for an endless run whose rows fall at the ends of updates, or as good as.

    A timed row is late by at most one update, and quick updates are thousandths of a window.
    """
    is_light = not (work.is_atari or work.is_nethack) and max(work.hidden) <= 64
    is_quick = is_light and work.cycle <= MOST_SAMPLES_OF_A_QUICK_UPDATE
    return ["total_steps=1e10", "log_interval=0.2" if is_quick else "audit=true"]
