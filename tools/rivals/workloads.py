"""The workloads, and each rival's settings for them."""

from dataclasses import dataclass
from typing import Any

OURS = "elasticrl"
OURS_VECTORIZED = "elasticrl-vectorized"
RIVALS = ("sb3", "sample-factory", "pufferlib")


@dataclass(frozen=True)
class Workload:
    title: str
    #: Our config. Rivals get its environment, network and sizes.
    config: str
    #: The least length of a rate's window. None measures the time to solve instead.
    seconds: float | None
    #: For each rival that can do the work, the changes to the `Job` that may suit it best.
    rivals: dict[str, list[dict[str, Any]]]
    #: The lead that we aim for over the best rival, by each of our trainers.
    targets: dict[str, float]
    #: Whether its tensors are large enough for glibc to map them afresh for each batch.
    allocator_matters: bool = False


# Where one choice of settings is not clearly best, a rival has several. The first round of a
# comparison tries each, and the later rounds use the winner.

# W1 has settings of its own, so that tuning ours changes nothing for the rivals. Sharing the trunk
# would let the baseline's large errors disturb the policy. A discount of 0.98 with a lambda of 0.8
# stalled below 300. This is a small search, and a wider one may find the rivals faster settings.
_SOLVING = {"hidden": [64, 64], "separate_baseline": True, "unroll": 16}
_LEARNERS = [
    _SOLVING | {"envs": 32, "batch": 512, "epochs": 2, "learning_rate": 3e-3},
    _SOLVING | {"envs": 32, "batch": 1024, "unroll": 32, "epochs": 5, "learning_rate": 2e-3},
]
# CartPole costs less than a message. With workers, Sample Factory made 0.7 times the steps for each
# second of CPU, which a second core may repay. PufferLib's workers spin, and made 0.3 times.
_ALONE = {"threads": 1}
_WITH_A_WORKER = {"threads": 1, "workers": 1}
# With a large model the learner is the limit. Taking turns, each phase has both cores. Acting
# beside the learner, in Sample Factory's own processes, was about as fast on a busy machine.
_IN_TURN = {"threads": 2, "env_threads": 2}
_SIDE_BY_SIDE = {"threads": 2, "workers": 1}

WORKLOADS = {
    "W1": Workload(
        "CartPole, launch to a mean of 475 over 100 episodes",
        "cartpole",
        None,
        dict.fromkeys(RIVALS, _LEARNERS),
        {OURS: 3},
    ),
    "W2": Workload(
        "CartPole",
        "bench_cartpole",
        2,
        {"sb3": [_ALONE], "sample-factory": [_ALONE, _WITH_A_WORKER], "pufferlib": [_ALONE]},
        {OURS: 2.5, OURS_VECTORIZED: 8},
    ),
    "W3": Workload(
        "NetHack, CDGPT5",
        "bench_nethack",
        15,
        {"sample-factory": [_IN_TURN, _SIDE_BY_SIDE]},
        {OURS: 3},
        allocator_matters=True,
    ),
    "W4": Workload(
        "Pong, Nature CNN",
        "bench_pong",
        8,
        {"sb3": [_IN_TURN], "sample-factory": [_IN_TURN, _SIDE_BY_SIDE], "pufferlib": [_IN_TURN]},
        {OURS: 2},
        allocator_matters=True,
    ),
}
