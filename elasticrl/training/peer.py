"""The peer loop: apply what has arrived, else learn, else act, else wait."""

import logging
from dataclasses import dataclass

from elasticrl.checkpoint.checkpointer import Checkpointer
from elasticrl.cluster import Accumulator, Group
from elasticrl.reporting.run_directory import RunDirectory
from elasticrl.reporting.sink import Row
from elasticrl.signals import StopRequest
from elasticrl.training.actor import Actor
from elasticrl.training.backlog import Backlog
from elasticrl.training.evaluator import Evaluator
from elasticrl.training.learner import Learner
from elasticrl.training.monitor import Monitor
from elasticrl.training.replica import Replica
from elasticrl.training.resources import MemorySweeper
from elasticrl.training.symptoms import Symptoms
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
    backlog: Backlog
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

    def train(self, actor: Actor | None, learner: Learner, symptoms: Symptoms) -> None:
        accumulator, algorithm = self.accumulator, self.replica.algorithm
        self.stopwatch.skip()
        self.monitor.begin([self.stopwatch, *([actor.stopwatch] if actor else [])])
        self._take_snapshot_if_due()  # the last leader may have died before it could
        while not (self.stop or self.finished):
            self._exchange_state()
            if accumulator.has_gradients():
                self._apply_update()
                symptoms.examine(len(self.group.members()))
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

    def leave(self) -> bool:
        """Apply the updates still under way, and save unless a peer that stays will.

        Returns whether this peer wrote the checkpoint, which only one of those that leave does.
        """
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
        if not should_save:
            return False
        has_written = self.checkpointer.save_last(row)
        self.backlog.publish(self.checkpointer.save)
        return has_written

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
        self._take_snapshot_if_due()
        if self.group.rpc.get_name() in update.contributors:
            self.replica.schedules.warn_of_unread()

    def _take_snapshot_if_due(self) -> None:
        progress = self.accumulator.progress()
        if self.backlog.is_due(progress.steps) and not self.backlog.pass_over(progress):
            self.backlog.hold(progress, self.checkpointer.snapshot(self._report()))

    def _report(self) -> Row:
        row = self.monitor.report()
        if self._leading:
            self.checkpointer.save_if_best(row)
        return row

    def _report_and_save(self) -> None:
        leading = self.accumulator.connected() and self.accumulator.is_leader()
        if leading and not self._leading:
            books = self.replica.books
            books.num_previous_leaders = self.directory.link_leader(books.num_previous_leaders) + 1
            self.backlog.look_again()
        elif self._leading and not leading:
            self.evaluator.close()
        self._leading = leading
        if self.monitor.is_due():
            self._report()
        self.monitor.glance_if_due()
        if not leading:
            self.backlog.let_go()
        elif not self.finished:  # the last save decides who plays the last evaluations
            self.checkpointer.save_if_due()
            self.backlog.publish(self.checkpointer.save)
            self.evaluator.attend(self.accumulator.progress().run_id)
