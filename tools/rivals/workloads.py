"""The workloads, and each rival's settings for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .progress import Goal

OURS = "elasticrl"
RIVALS = ("sb3", "sample-factory", "pufferlib")
ROOT = Path(__file__).resolve().parents[2]
AGENT = ROOT / "agents/nethack_small"
REHEARSAL = "rivals.rehearsal:Rehearsal"


@dataclass(frozen=True)
class Workload:
    title: str
    #: Our config. Rivals get its environment, network and sizes.
    config: str
    #: The least length of a rate's window, or a goal to measure the time to.
    measure: float | Goal
    #: For each rival that can do the work, the changes to the `Job` that may suit it best.
    rivals: dict[str, list[dict[str, Any]]]
    #: The lead that we aim for over the best rival.
    target: float
    #: Whether its tensors are large enough for glibc to map them afresh for each batch.
    allocator_matters: bool = False
    #: Of our config.
    overrides: tuple[str, ...] = ()

    @property
    def is_timed(self) -> bool:
        return isinstance(self.measure, Goal)


# Where one choice of settings is not clearly best, a rival has several. The first round of a
# comparison tries each, and the later rounds use the winner.

# Solving CartPole has settings of its own, so that tuning ours changes nothing for the rivals.
# Sharing the trunk would let the baseline's large errors disturb the policy. A discount of 0.98
# with a lambda of 0.8 stalled below 300. A wider search may find the rivals faster settings.
_SOLVING = {"hidden": [64, 64], "separate_baseline": True, "unroll": 16}
_LEARNERS = [
    _SOLVING | {"envs": 32, "batch": 512, "epochs": 2, "learning_rate": 3e-3},
    _SOLVING | {"envs": 32, "batch": 1024, "unroll": 32, "epochs": 5, "learning_rate": 2e-3},
]
# CartPole costs less than a message. With workers, Sample Factory made 0.7 times the steps for each
# second of CPU, which a second core may repay. PufferLib's workers spin, and made 0.3 times.
_ALONE = {"threads": 1}
_WITH_A_WORKER = {"threads": 1, "workers": 1}
_WITH_TWO_WORKERS = {"threads": 1, "workers": 2}
# With a large model the learner is the limit. Taking turns, each phase has both cores. Acting
# beside the learner, in Sample Factory's own processes, was about as fast on a busy machine.
_IN_TURN = {"threads": 2, "env_threads": 2}
_SIDE_BY_SIDE = {"threads": 2, "workers": 1}
# The settings of `pong.yaml`, and the scaling that our normaliser arrives at.
_PONG_RECIPE = _IN_TURN | {
    "epochs": 2,
    "learning_rate": 5e-4,
    "annealed_over": 800_000,
    "own_normaliser": True,
    "discount": 0.99,
    "gae_lambda": 0.9,
    "entropy": 0.025,
    "gradient_limit": 0.5,
    "pixel_mean": 87.0,
    "pixel_scale": 25.5,
}

WORKLOADS = {
    "nethack-trained": Workload(
        "CDGPT5, on the shipped agent's games",
        "bench_nethack",
        15,
        {"sample-factory": [_IN_TURN, _SIDE_BY_SIDE]},
        4,
        allocator_matters=True,
        overrides=("character=mon-hum-neu-mal", f"env.wrappers=[{REHEARSAL}]"),
    ),
    "nethack": Workload(
        "CDGPT5, on its own untrained play",
        "bench_nethack",
        15,
        {"sample-factory": [_IN_TURN, _SIDE_BY_SIDE]},
        5,
        allocator_matters=True,
    ),
    "nethack-small": Workload(
        "nethack_small, with the shipped agent's weights",
        "nethack_small",
        8,
        {
            "sample-factory": [
                choice | {"learning_rate": 0} for choice in (_ALONE, _WITH_TWO_WORKERS)
            ]
        },
        3,
        overrides=(f"warmstart_from_path={AGENT}", "adam_learning_rate=0"),
    ),
    "pong": Workload(
        "Pong, Nature CNN",
        "bench_pong",
        8,
        {"sb3": [_IN_TURN], "sample-factory": [_IN_TURN, _SIDE_BY_SIDE], "pufferlib": [_IN_TURN]},
        2.5,
        allocator_matters=True,
    ),
    "cartpole": Workload(
        "CartPole, one Python environment in each slot",
        "bench_cartpole",
        3,
        {"sb3": [_ALONE], "sample-factory": [_ALONE, _WITH_A_WORKER], "pufferlib": [_ALONE]},
        2.5,
    ),
    "cartpole-vector": Workload(
        "Gymnasium's vector CartPole, and for PufferLib its own in C",
        "bench_cartpole",
        3,
        {"pufferlib": [{"in_c": True, "threads": threads} for threads in (1, 2)]},
        1,
        overrides=("env.vectorized=true",),
    ),
    "solve-cartpole": Workload(
        "CartPole, launch to a mean of 475 over 100 episodes",
        "cartpole",
        Goal(score=475, episodes=100, seconds=40),
        dict.fromkeys(RIVALS, _LEARNERS),
        3,
    ),
    "solve-pong": Workload(
        "Pong, launch to a mean of +18 over 20 games",
        "pong",
        Goal(score=18, episodes=20, seconds=10_000),
        {rival: [_PONG_RECIPE] for rival in RIVALS},
        2.5,
    ),
}
#: The last takes hours.
USUAL = tuple(WORKLOADS)[:-1]
