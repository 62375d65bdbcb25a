"""Restarts the children that die, relays what they say, and stops them all at the end."""

import collections
import contextlib
import logging
import select
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from elasticrl.errors import RunError, UserError
from elasticrl.signals import StopRequest
from elasticrl.supervisor.child import UNFINISHED, Child, was_interrupted

log = logging.getLogger(__name__)

_TICK = 0.05
_REMINDER_SECONDS = 10.0


@dataclass(frozen=True)
class Patience:
    #: Seconds before a restart. They double with each death in a row.
    first_pause: float = 0.5
    #: Deaths in a row after which a child is given up.
    most_deaths: int = 5
    #: Seconds of life that end such a row.
    healthy_after: float = 60.0
    #: Seconds for saving and leaving, before SIGKILL.
    time_to_leave: float = 120.0


class Supervisor:
    def __init__(
        self,
        peers: Sequence[Child],
        broker: Child | None,
        stop: StopRequest,
        min_peers: int = 1,
        patience: Patience = Patience(),
    ) -> None:
        self._peers, self._broker, self._stop = list(peers), broker, stop
        self._min_peers, self._patience = min_peers, patience
        self._children = [*filter(None, [broker]), *peers]
        self._start_at = dict.fromkeys(self._children, 0.0)
        self._deaths: collections.Counter[Child] = collections.Counter()
        self._finished = False

    def run(self) -> bool:
        """Whether the run is finished. However it ends, no child is left."""
        try:
            while not (self._stop or self._finished):
                self._start_those_due()
                for child, status in self._attend():
                    self._after_exit(child, status)
        finally:
            failures = self._dismiss(self._peers)
            self._dismiss(self._children)
        for child, status in failures:
            raise self._error(child, status, "while it was leaving")
        return self._finished

    def _start_those_due(self) -> None:
        for child in [each for each, at in self._start_at.items() if at <= time.monotonic()]:
            del self._start_at[child]
            try:
                child.start()
            except OSError as error:
                raise RunError(f"Cannot start {child.name}: {error.strerror}.") from error

    def _attend(self) -> list[tuple[Child, int]]:
        """Wait a moment, relay output, and return who has exited, with what status."""
        outputs = [fd for child in self._children if (fd := child.output()) is not None]
        select.select(outputs, [], [], _TICK)
        exits = []
        for child in self._children:
            status = child.process.poll() if child.process else None
            lines = child.read_lines(last=status is not None)
            if self._is_heard(child):
                _show(child, lines)
            if status is not None:
                child.process = None
                exits.append((child, status))
        return exits

    def _is_heard(self, child: Child) -> bool:
        """Others' lines would tear a live dashboard. Each peer keeps a log file anyway."""
        return child.owns_terminal or not any(peer.owns_terminal for peer in self._peers)

    def _after_exit(self, child: Child, status: int) -> None:
        if child is not self._broker and status == 0:
            self._finished = True
        elif status == UserError.exit_status:
            raise self._error(child, status, "and a restart would not help")
        elif not (self._stop or self._finished):
            self._restart_or_give_up(child, status)

    def _restart_or_give_up(self, child: Child, status: int) -> None:
        patience = self._patience
        if time.monotonic() - child.started_at >= patience.healthy_after:
            self._deaths[child] = 0
        self._deaths[child] += 1
        if (deaths := self._deaths[child]) < patience.most_deaths:
            pause = patience.first_pause * 2 ** (deaths - 1)
            if status > 0 and status != UNFINISHED:
                self._show_last_words(child)
            log.warning("Process %r %s. Restarting it in %g s.", child.name, _ending(status), pause)
            self._start_at[child] = time.monotonic() + pause
            return
        error = self._error(child, status, f"{deaths} times in a row")
        if child is self._broker or len(self._peers) <= self._min_peers:
            raise error
        self._peers.remove(child)
        log.error("%s The others go on without it.", error)

    def _dismiss(self, children: Sequence[Child]) -> list[tuple[Child, int]]:
        """Have them save and leave. Returns those that failed to, with their status."""
        for child in children:
            child.send(signal.SIGTERM)
            child.send(signal.SIGCONT)
        failures, began, reminders = [], time.monotonic(), 1
        while staying := [child for child in children if child.process]:
            waited = time.monotonic() - began
            if waited > self._patience.time_to_leave:
                for child in staying:
                    child.send(signal.SIGKILL)
            if waited > reminders * _REMINDER_SECONDS:
                reminders += 1
                log.warning("Waiting for %s to leave.", ", ".join(each.name for each in staying))
            for child, status in self._attend():
                self._finished |= child is not self._broker and status == 0
                # One that died of the signal had no handlers yet, and so nothing to save.
                if child in children and status != 0 and not was_interrupted(status):
                    failures.append((child, status))
        return failures

    def _error(self, child: Child, status: int, circumstance: str) -> RunError:
        self._show_last_words(child)
        kind = UserError if status == UserError.exit_status else RunError
        return kind(
            f"Process {child.name!r} {_ending(status)} {circumstance}. Its output is above."
        )

    def _show_last_words(self, child: Child) -> None:
        if not self._is_heard(child):
            _show(child, child.tail)


def _ending(status: int) -> str:
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return "left on a signal" if status in (0, UNFINISHED) else f"exited with status {status}"


def _show(child: Child, lines: Iterable[str]) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not end the run
        sys.stderr.write("".join(f"[{child.name}] {line}\n" for line in lines))
        sys.stderr.flush()
