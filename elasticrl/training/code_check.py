"""Warns when peers' models have the same name and shapes, and compute different functions."""

import logging
import time

from gymnasium import spaces

from elasticrl.cluster import Group
from elasticrl.models.probe import differ, probe_outputs
from elasticrl.models.runner import Runner

log = logging.getLogger(__name__)

#: GPUs may multiply in TF32. No peer is refused, since some models magnify any rounding.
CPU_TOLERANCE, GPU_TOLERANCE = 1e-3, 5e-2
SECONDS_BETWEEN_LOOKS = 1.0


class CodeCheck:
    def __init__(self, runner: Runner, observations: spaces.Dict, group: Group) -> None:
        self._runner, self._observations, self._group = runner, observations, group
        self._own: dict | None = None
        self._warned: set[str] = set()
        self._next_look = 0.0

    def compare_if_due(self) -> None:
        """Between two steps. A peer that is alone pays nothing."""
        if time.monotonic() < self._next_look or len(self._group.members()) < 2:
            return
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        if self._own is None:
            self._own = self._probe()
            self._group.set_info(self._group.info() | {"probe": self._own})
        for name, info in self._group.member_info().items():
            theirs = info.get("probe")
            if self._own and theirs and name not in self._warned:
                on_cpus = self._own["on_cpu"] and theirs["on_cpu"]
                tolerance = CPU_TOLERANCE if on_cpus else GPU_TOLERANCE
                if differ(self._own["outputs"], theirs["outputs"], tolerance):
                    self._warned.add(name)
                    log.warning(
                        "The model of %s gives other outputs than this peer's, for the same "
                        "weights and inputs: they run different code, and their gradients do not "
                        "belong together. Stop the peer whose code is the wrong one.",
                        name,
                    )

    def _probe(self) -> dict:
        try:
            outputs = probe_outputs(self._runner, self._observations)
        except Exception as error:  # a model may refuse inputs that no game would give it
            log.info("The model's code is not compared with other peers': %r", error)
            return {}
        finally:
            self._runner.weights_changed()
        return {"outputs": outputs, "on_cpu": self._runner.device.type == "cpu"}
