"""The peer loop: apply what has arrived, else learn, else act, else wait."""

import logging
import shlex
from dataclasses import dataclass
from typing import Any

from elasticrl.cluster import Accumulator, Group, Progress
from elasticrl.evaluation.periodic import Evaluator
from elasticrl.reporting.sink import Row
from elasticrl.reporting.sinks.run_directory import RunDirectory
from elasticrl.run.backlog import Backlog
from elasticrl.run.checkpointer import Checkpointer
from elasticrl.run.identity import Identity
from elasticrl.run.saving import Copy
from elasticrl.run.tenancy import Tenancy
from elasticrl.signals import StopRequest
from elasticrl.training.actor import Actor
from elasticrl.training.code_check import CodeCheck
from elasticrl.training.learner import Learner
from elasticrl.training.monitor import Monitor
from elasticrl.training.replica import Replica
from elasticrl.training.resources import MemorySweeper
from elasticrl.training.symptoms import Symptoms
from elasticrl.training.timing import Stopwatch
from elasticrl.training.unroll_actor import UnrollActor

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
    tenancy: Tenancy
    code_check: CodeCheck
    stop: StopRequest
    total_steps: int

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch()
        self._sweeper = MemorySweeper()
        self._leading = False
        self._announced_steps = 0
        #: The state that this peer held until a trained run took its place.
        self.displaced: Copy | None = None
        self.accumulator.before_new_state(self._before_new_state)

    @property
    def finished(self) -> bool:
        return self.replica.trained_steps >= self.total_steps

    def join(self) -> bool:
        """Wait until this peer holds the group's state. False if it was told to stop first."""
        while not self.stop:
            self._sweeper.sweep_if_due()  # at first, of the checkpoint that was read
            self._exchange_state()
            # The list of members, which the seeds depend on, may lag the state by one poll.
            if self.accumulator.connected() and self.group.active():
                return True
            self.accumulator.wait(IDLE_SECONDS)
        return False

    def train(
        self, actor: Actor | UnrollActor | None, learner: Learner, symptoms: Symptoms
    ) -> None:
        accumulator, algorithm = self.accumulator, self.replica.algorithm
        self.tenancy.lease.on_loss = self._on_deletion
        self.stopwatch.skip()
        self.monitor.begin([self.stopwatch, *([actor.stopwatch] if actor else [])])
        self._take_snapshot_if_due()  # the last leader may have died before it could
        while not (self.stop or self.finished):
            self._exchange_state()
            if self.displaced:
                break
            if accumulator.has_gradients():
                self._apply_update()
                symptoms.examine(len(self.group.members()))
            elif algorithm.has_batch() and accumulator.wants_gradients():
                self.stopwatch.lap("reducing")
                if (delta := learner.contribute()) is not None:
                    self.monitor.record_local(delta)
            elif actor and accumulator.connected() and algorithm.wants_experience():
                self.stopwatch.lap("reducing")
                actor.step(accumulator.model_version(), self._would_act_again)
                self.stopwatch.skip()
            else:
                accumulator.wait(IDLE_SECONDS)
                self.stopwatch.lap("waiting")
            self._report_and_save()
            self._sweeper.sweep_if_due()

    def leave(self) -> bool:
        """Apply the updates still under way, and save, whatever is raised meanwhile.

        Returns whether this peer wrote the checkpoint, which only one of a folder's peers does.
        """
        row: Row = {}
        self.evaluator.dismiss()
        self.tenancy.announce_leaving()
        self.accumulator.request_leave()
        try:
            while self.replica.is_whole and not self.accumulator.has_left():
                self._exchange_state()
                if self.accumulator.has_gradients():
                    self._apply_update()
                else:
                    self.accumulator.wait(IDLE_SECONDS)
            if self.replica.is_whole:
                row = self.monitor.report()
        finally:
            has_written = self._save_last(row)
        return has_written

    def _save_last(self, row: Row) -> bool:
        checkpointer = self.checkpointer
        if self.displaced:
            self._set_displaced_aside(self.displaced)
        if not self.accumulator.is_sound():
            return False
        # At the end, those that seem to stay are about to leave too.
        is_last = self.accumulator.should_save() or self.finished
        has_written = checkpointer.save_last(row, is_only_copy=is_last)
        if row and (self._leading or (has_written and is_last)):
            checkpointer.save_last_if_best(row)
        if self._leading or (has_written and is_last):
            self.backlog.publish(checkpointer.writer)
        checkpointer.writer.drain()
        return has_written

    def _set_displaced_aside(self, copy: Copy) -> None:
        path = self.checkpointer.set_aside(copy)
        log.warning(
            "This run began from nothing, and gives way to one of the same settings that a peer "
            "has resumed. Its %s steps are kept. To go on with them: elasticrl fork %s NEW_SAVEDIR",
            *(f"{copy.identity.steps:,}", shlex.quote(str(path))),
        )

    def _would_act_again(self) -> bool:
        algorithm = self.replica.algorithm
        return algorithm.wants_experience() and not algorithm.has_batch()

    def _has_own_disk(self) -> bool:
        """Then it keeps a copy, so that losing the leader's disk loses no run."""
        return not self.tenancy.shares_disk_with(self.accumulator.get_leader())

    def _scored_by_leader(self) -> int:
        info = self.group.member_info().get(self.accumulator.get_leader(), {})
        return int(info.get("scored_steps", 0))

    def _on_deletion(self) -> None:
        log.warning("%s was deleted, and is made again.", self.directory.savedir)
        self.checkpointer.save_soon()
        self.directory.restore()

    def _exchange_state(self) -> None:
        self.group.update()
        self.accumulator.update()
        if self.accumulator.has_new_state():
            self._take_state(self.accumulator.state())
        if self.accumulator.wants_state():
            self.accumulator.set_state(self.replica.state_dict())

    def _before_new_state(self, coming: Progress) -> None:
        if self.replica.identity.run_id not in ("", coming.run_id):
            self.displaced = self.checkpointer.copy()
        self.replica.is_whole = False

    def _take_state(self, state: dict[str, Any]) -> None:
        held = self.replica.identity
        new = Identity.from_plain(state["experiment"], self.accumulator.progress())
        self.replica.load_state_dict(state, new)
        self.accumulator.set_seed(new.seed)
        if held.run_id == new.run_id and not new.is_in_line_with(held):
            log.warning(
                "The group has gone another way, to %s steps. The %s steps that this peer had "
                "beside that are discarded.",
                *(f"{new.steps:,}", f"{held.steps_missing_from(new):,}"),
            )
            self.checkpointer.save_soon()
            self.backlog.follow(new)

    def _apply_update(self) -> None:
        update = self.accumulator.last_update()
        self.stopwatch.lap("reducing")
        self.replica.apply(update, self.accumulator.progress())
        self.accumulator.zero_gradients()
        self.stopwatch.lap("learning")
        self.monitor.audit(update)
        self._take_snapshot_if_due()
        if self.group.rpc.get_name() in update.contributors:
            self.replica.schedules.warn_of_unread()

    def _take_snapshot_if_due(self) -> None:
        identity = self.replica.identity
        if self.backlog.is_due(identity.steps) and not self.displaced:
            self.backlog.hold(identity, self.checkpointer.snapshot(self._report()))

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
            self.evaluator.dismiss()
        self._leading = leading
        if self.finished:  # the last save decides who plays the last evaluations
            return
        if self.monitor.is_due():
            self._report()
        self.monitor.glance_if_due()
        checkpointer = self.checkpointer
        checkpointer.writer.check()
        self.code_check.compare_if_due()
        if leading:
            checkpointer.save_if_due()
            self.backlog.publish(checkpointer.writer, checkpointer.save)
            self.evaluator.attend()
            if self.evaluator.scored_steps != self._announced_steps:
                self._announced_steps = self.evaluator.scored_steps
                self.group.set_info(self.group.info() | {"scored_steps": self._announced_steps})
            return
        self.backlog.let_go(checkpointer.writer, self._scored_by_leader)
        if self.accumulator.connected() and self._has_own_disk():
            checkpointer.save_if_due()
