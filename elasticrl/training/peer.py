"""The peer loop: apply what has arrived, else learn, else act, else wait."""

import logging
from dataclasses import dataclass

from elasticrl.checkpoint.checkpointer import Checkpointer
from elasticrl.checkpoint.config import EVAL_RETURN
from elasticrl.cluster import Accumulator, Group
from elasticrl.reporting.run_directory import RunDirectory
from elasticrl.signals import StopRequest
from elasticrl.training.actor import Actor
from elasticrl.training.evaluator import Evaluator
from elasticrl.training.learner import Learner
from elasticrl.training.monitor import Monitor
from elasticrl.training.replica import Replica
from elasticrl.training.resources import MemorySweeper
from elasticrl.training.timing import Stopwatch

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.05


@dataclass
class Peer:
    """The weights change only here, on the main thread, between one step and the next."""

    group: Group
    accumulator: Accumulator
    replica: Replica
    monitor: Monitor
    checkpointer: Checkpointer
    evaluator: Evaluator
    directory: RunDirectory
    stop: StopRequest
    total_steps: int

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch()
        self._sweeper = MemorySweeper()
        self._leading = False

    @property
    def finished(self) -> bool:
        return self.replica.trained_steps >= self.total_steps

    def join(self) -> bool:
        """Wait until this peer holds the group's state. False if it was told to stop first."""
        while not self.stop:
            self._exchange_state()
            # The list of members, which the seeds depend on, may lag the state by one poll.
            if self.accumulator.connected() and self.group.active():
                return True
            self.accumulator.wait(IDLE_SECONDS)
        return False

    def train(self, actor: Actor | None, learner: Learner) -> None:
        accumulator, algorithm = self.accumulator, self.replica.algorithm
        self.stopwatch.skip()
        self.monitor.begin([self.stopwatch, *([actor.stopwatch] if actor else [])])
        while not (self.stop or self.finished):
            self._exchange_state()
            if accumulator.has_gradients():
                self._apply_update()
            elif algorithm.has_batch() and accumulator.wants_gradients():
                self.stopwatch.lap("reducing")
                if (delta := learner.contribute()) is not None:
                    self.monitor.record_local(delta)
            elif actor and accumulator.connected() and algorithm.wants_experience():
                self.stopwatch.lap("reducing")
                actor.step(accumulator.model_version())
                self.stopwatch.skip()
            else:
                accumulator.wait(IDLE_SECONDS)
                self.stopwatch.lap("waiting")
            self._report_and_save()
            self._sweeper.sweep_if_due()
            if returns := self.evaluator.collect():
                learner.attach(EVAL_RETURN, returns)

    def leave(self) -> None:
        """Apply the updates still under way, and save unless a peer that stays will."""
        was_member = self.accumulator.connected()
        self.accumulator.request_leave()
        while not self.accumulator.has_left():
            self._exchange_state()
            if self.accumulator.has_gradients():
                self._apply_update()
            else:
                self.accumulator.wait(IDLE_SECONDS)
        should_save = self.accumulator.should_save()
        if was_member or should_save:
            row = self.monitor.report()
        if should_save:
            self.checkpointer.save_last()
            self.checkpointer.save_if_best(row, is_last=True)

    def _exchange_state(self) -> None:
        self.group.update()
        self.accumulator.update()
        if self.accumulator.has_new_state():
            self.replica.load_state_dict(self.accumulator.state())
        if self.accumulator.wants_state():
            self.accumulator.set_state(self.replica.state_dict())

    def _apply_update(self) -> None:
        update = self.accumulator.last_update()
        self.stopwatch.lap("reducing")
        self.replica.apply(update)
        self.accumulator.zero_gradients()
        self.stopwatch.lap("learning")
        self.monitor.audit(update)
        if self.group.rpc.get_name() in update.contributors:
            self.replica.schedules.warn_of_unread()

    def _report_and_save(self) -> None:
        leading = self.accumulator.connected() and self.accumulator.is_leader()
        if leading and not self._leading:
            books = self.replica.books
            books.num_previous_leaders = self.directory.link_leader(books.num_previous_leaders) + 1
        self._leading = leading
        if self.monitor.is_due():
            row = self.monitor.report()
            if leading:
                self.checkpointer.save_if_best(row)
        self.monitor.glance_if_due()
        if leading:
            self.checkpointer.save_if_due()
            self.evaluator.start_if_due(self.replica.trained_steps)
