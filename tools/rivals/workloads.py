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
    #: For each rival that can do the work, its changes to the `Job`.
    rivals: dict[str, dict[str, Any]]
    #: The lead that we aim for over the best rival, by each of our trainers.
    targets: dict[str, float]
    #: Whether its tensors are large enough for glibc to map them afresh for each batch.
    allocator_matters: bool = False


WORKLOADS = {
    "W1": Workload(
        "CartPole, launch to a mean of 475 over 100 episodes",
        "cartpole",
        None,
        {
            "sb3": {"learning_rate": 3e-3, "epochs": 2},
            "sample-factory": {"learning_rate": 3e-3, "epochs": 2},
            "pufferlib": {"learning_rate": 3e-3, "epochs": 2},
        },
        {OURS: 3},
    ),
    "W2": Workload(
        "CartPole",
        "bench_cartpole",
        2.5,
        {"sb3": {}, "sample-factory": {}, "pufferlib": {}},
        {OURS: 2.5, OURS_VECTORIZED: 8},
    ),
    "W3": Workload(
        "NetHack, CDGPT5",
        "bench_nethack",
        6,
        {"sample-factory": {"threads": 2}},
        {OURS: 3},
        allocator_matters=True,
    ),
    "W4": Workload(
        "Pong, Nature CNN",
        "bench_pong",
        4,
        {rival: {"threads": 2, "env_threads": 2} for rival in RIVALS},
        {OURS: 2},
        allocator_matters=True,
    ),
}
