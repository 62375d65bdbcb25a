"""The dashboard's thread. Training only appends to its queues, so no terminal can hold it up."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from elasticrl.reporting.sink import EVALUATED, PeerStatus, Row, Sink
from elasticrl.reporting.sinks import console as progress_lines
from elasticrl.reporting.sinks.dashboard.machine import Meter
from elasticrl.reporting.sinks.dashboard.scene import MOST_EVENTS, Event, Scene
from elasticrl.reporting.sinks.dashboard.terminal import LineCatcher, Terminal
from elasticrl.reporting.sinks.text_log import screen_diverted_to
from elasticrl.reporting.text import printable

log = logging.getLogger(__name__)
T = TypeVar("T")

SECONDS_BETWEEN_FRAMES = 1.0
SECONDS_BETWEEN_READINGS = 4.0
SECONDS_FOR_LAST_FRAME = 5.0
EVENTS_LEFT_ON_SCREEN = 4


class Dashboard(Sink):
    """Takes the screen at the first glance: until training begins, log lines say more."""

    is_live = True

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._scene = Scene(flags)
        self._terminal = Terminal(sys.stderr)
        self._formatter = logging.Formatter(flags["log_fmt"])
        self._rows: deque[Row] = deque(maxlen=100)
        self._events: deque[Event] = deque(maxlen=MOST_EVENTS)
        #: Warnings and prints, which scroll away above the picture, whole.
        self._lines: deque[str] = deque(maxlen=1000)
        self._closing = threading.Event()
        self._hold_on_screen = contextlib.ExitStack()
        self._thread = threading.Thread(target=self._run, name="dashboard", daemon=True)

    def write(self, row: Row) -> None:
        self._rows.append(row)

    def glance(self, row: Row, members: Sequence[PeerStatus]) -> None:
        self._rows.append(row)
        self._scene.members = members
        if self._thread.ident is None:
            self._take_screen()
            self._thread.start()

    def evaluated(self, row: Row) -> None:
        self._rows.append({EVALUATED: row[EVALUATED]})

    def close(self) -> None:
        self._hold_on_screen.close()
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(SECONDS_FOR_LAST_FRAME)

    def _take_screen(self) -> None:
        stack = self._hold_on_screen
        stack.enter_context(screen_diverted_to(self._take_record))
        for stream, redirect in (
            (sys.stdout, contextlib.redirect_stdout),
            (sys.stderr, contextlib.redirect_stderr),
        ):
            if stream is not None and stream.isatty():
                catcher = stack.enter_context(LineCatcher(stream, self._lines.append))
                stack.enter_context(redirect(catcher))
        if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
            stack.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
            sys.breakpointhook = self._give_way_to_debugger

    def _give_way_to_debugger(self) -> None:
        import pdb

        self.close()
        pdb.Pdb().set_trace(sys._getframe(1))

    def _take_record(self, record: logging.LogRecord) -> None:
        if record.name == progress_lines.log.name:
            return
        event = Event(record.created, record.levelno, record.getMessage())
        self._events.append(event)
        if event.is_alarming:
            self._lines.extend(self._formatter.format(record).split("\n"))

    def _run(self) -> None:
        try:
            self._show()
        except OSError:
            pass  # the terminal has gone, and the files have everything
        except Exception:
            self._hold_on_screen.close()
            log.exception("The dashboard failed. Training goes on, with plain lines.")

    def _show(self) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.text import Text

        from elasticrl.reporting.sinks.dashboard.layout import draw, event_line

        scene, meter = self._scene, Meter()
        next_reading = time.monotonic() + SECONDS_BETWEEN_FRAMES
        console = Console(file=self._terminal, force_terminal=True)  # type: ignore[arg-type]

        def catch_up() -> None:
            console.size = self._terminal.size()
            for row in _drained(self._rows):
                scene.take_in(row)
            scene.events.extend(_drained(self._events))
            if lines := [printable(line.expandtabs()) for line in _drained(self._lines)]:
                console.print(Text("\n".join(lines)), soft_wrap=True)

        quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
        with Live(console=console, transient=True, **quiet) as live:  # type: ignore[arg-type]
            console.show_cursor()  # or a SIGKILL would leave the shell without one
            while not self._closing.is_set():
                catch_up()
                if time.monotonic() >= next_reading:
                    scene.usage = meter.read()
                    next_reading = time.monotonic() + SECONDS_BETWEEN_READINGS
                # The cursor rests on an empty line, where the echo of Ctrl-C cannot wrap.
                lines = draw(scene, console.width, console.height - 1)
                live.update(Group(*lines, Text()), refresh=True)
                self._closing.wait(SECONDS_BETWEEN_FRAMES)
        catch_up()
        console.print(Group(*draw(scene, console.width, 23, with_events=False)))
        for event in list(scene.events)[-EVENTS_LEFT_ON_SCREEN:]:
            console.print(event_line(event), soft_wrap=True)


def _drained(queue: deque[T]) -> Iterator[T]:
    for _ in range(len(queue)):
        yield queue.popleft()
