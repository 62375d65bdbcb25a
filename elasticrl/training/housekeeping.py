"""What a peer does beside training: rows, checkpoints and snapshots, and as the leader far more."""

import logging
import shlex
from dataclasses import dataclass

from elasticrl.cluster import Accumulator, Group
from elasticrl.evaluation.periodic import Evaluator
from elasticrl.reporting.sink import Row
from elasticrl.reporting.sinks.run_directory import RunDirectory
from elasticrl.run.backlog import Backlog
from elasticrl.run.checkpointer import Checkpointer
from elasticrl.run.identity import Identity
from elasticrl.run.saving import Copy
from elasticrl.run.tenancy import Tenancy
from elasticrl.training.code_check import CodeCheck
from elasticrl.training.monitor import Monitor
from elasticrl.training.replica import Replica

log = logging.getLogger(__name__)


@dataclass
class Housekeeper:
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

    def __post_init__(self) -> None:
        self._leading = False
        self._announced_steps = 0
        #: The state that this peer held until a trained run took its place.
        self.displaced: Copy | None = None

    def begin(self) -> None:
        self.tenancy.lease.on_loss = self._on_deletion
        self.take_snapshot_if_due()  # the last leader may have died before it could

    def attend(self, is_finished: bool) -> None:
        """Between any two steps of the loop."""
        leading = self.accumulator.connected() and self.accumulator.is_leader()
        if leading and not self._leading:
            books = self.replica.books
            books.num_previous_leaders = self.directory.link_leader(books.num_previous_leaders) + 1
            self.backlog.look_again()
        elif self._leading and not leading:
            self.evaluator.dismiss()
        self._leading = leading
        if is_finished:  # the last save decides who plays the last evaluations
            return
        if self.monitor.is_due():
            self._report()
        self.monitor.glance_if_due()
        self.checkpointer.writer.check()
        self.code_check.compare_if_due()
        if leading:
            self._lead()
        else:
            self._follow()

    def take_snapshot_if_due(self) -> None:
        identity = self.replica.identity
        if self.backlog.is_due(identity.steps) and not self.displaced:
            self.backlog.hold(identity, self.checkpointer.snapshot(self._report()))

    def keep_if_displaced(self, coming_run_id: str) -> None:
        if self.replica.identity.run_id not in ("", coming_run_id):
            self.displaced = self.checkpointer.copy()

    def note_discarded(self, held: Identity, new: Identity) -> None:
        if held.run_id == new.run_id and not new.is_in_line_with(held):
            log.warning(
                "The group has gone another way, to %s steps. The %s steps that this peer had "
                "beside that are discarded.",
                *(f"{new.steps:,}", f"{held.steps_missing_from(new):,}"),
            )
            self.checkpointer.save_soon()
            self.backlog.follow(new)

    def begin_leaving(self) -> None:
        self.evaluator.dismiss()
        self.tenancy.announce_leaving()

    def save_last(self, row: Row, is_finished: bool) -> bool:
        """Whether this peer wrote the checkpoint, which only one of a folder's peers does."""
        checkpointer = self.checkpointer
        if self.displaced:
            self._set_aside(self.displaced)
        if not self.accumulator.is_sound():
            return False
        # At the end, those that seem to stay are about to leave too.
        is_last = self.accumulator.should_save() or is_finished
        has_written = checkpointer.save_last(row, is_only_copy=is_last)
        if self._leading or (has_written and is_last):
            if row:
                checkpointer.save_last_if_best(row)
            self.backlog.publish(checkpointer.writer)
        checkpointer.writer.drain()
        return has_written

    def _lead(self) -> None:
        self.checkpointer.save_if_due()
        self.backlog.publish(self.checkpointer.writer, self.checkpointer.save)
        self.evaluator.attend()
        if self.evaluator.scored_steps != self._announced_steps:
            self._announced_steps = self.evaluator.scored_steps
            self.group.set_info(self.group.info() | {"scored_steps": self._announced_steps})

    def _follow(self) -> None:
        """With a disk of its own it keeps a copy, so that losing the leader's loses no run."""
        self.backlog.let_go(self.checkpointer.writer, self._scored_by_leader)
        accumulator = self.accumulator
        if accumulator.connected() and not self.tenancy.shares_disk_with(accumulator.get_leader()):
            self.checkpointer.save_if_due()

    def _report(self) -> Row:
        row = self.monitor.report()
        if self._leading:
            self.checkpointer.save_if_best(row)
        return row

    def _scored_by_leader(self) -> int:
        info = self.group.member_info().get(self.accumulator.get_leader(), {})
        return int(info.get("scored_steps", 0))

    def _set_aside(self, copy: Copy) -> None:
        path = self.checkpointer.set_aside(copy)
        log.warning(
            "This run began from nothing, and gives way to one of the same settings that a peer "
            "has resumed. Its %s steps are kept. To go on with them: elasticrl fork %s NEW_SAVEDIR",
            *(f"{copy.identity.steps:,}", shlex.quote(str(path))),
        )

    def _on_deletion(self) -> None:
        log.warning("%s was deleted, and is made again.", self.directory.savedir)
        self.checkpointer.save_soon()
        self.directory.restore()
