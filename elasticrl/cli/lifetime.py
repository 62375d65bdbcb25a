"""What a peer, a broker and a supervisor all do about signals and about their SLURM job."""

import argparse
import os
from collections.abc import Callable

from elasticrl.signals import StopRequest, ignore_leave_signals
from elasticrl.slurm.crashes import go_on_in_a_child
from elasticrl.slurm.requeue import run_requeueably
from elasticrl.supervisor.child import SUPERVISED, UNFINISHED

#: Trains until it is asked to stop, and returns whether the run is finished.
Train = Callable[[argparse.Namespace, StopRequest], bool]


def run_until_stopped(work: Callable[[StopRequest], bool]) -> bool:
    """`work` ends when it is asked to, and returns whether it is finished for good."""
    stop = StopRequest()  # first, so that a signal during the slow imports is a clean exit too
    try:
        return work(stop) if _is_supervised() else run_requeueably(lambda: work(stop), stop)
    finally:
        ignore_leave_signals()


def run_to_exit(work: Callable[[StopRequest], bool]) -> int:
    """`run_until_stopped`, as all that this process does. A crash requeues its job too."""
    if not _is_supervised():
        go_on_in_a_child()
    finished = run_until_stopped(work)
    return UNFINISHED if _is_supervised() and not finished else 0


def _is_supervised() -> bool:
    return SUPERVISED in os.environ
