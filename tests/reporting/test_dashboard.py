"""The dashboard on a real pseudo-terminal."""

import logging
import os
import pty
import re
import select
import sys
import termios
from contextlib import closing, contextmanager, redirect_stderr, suppress

import pytest

from elasticrl.reporting.sink import PeerStatus
from elasticrl.reporting.sinks.dashboard import layout, live
from elasticrl.reporting.sinks.dashboard.live import Dashboard
from elasticrl.reporting.sinks.dashboard.terminal import is_interactive
from elasticrl.reporting.sinks.text_log import ScreenHandler, logging_to
from tests.integration.lab import wait_for
from tests.reporting.rows import FLAGS, row

log = logging.getLogger("elasticrl.test")
MEMBERS = [PeerStatus("ant", True, 100.0)]


class Screen:
    def __init__(self):
        self.master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (24, 80))
        self.stream = os.fdopen(slave, "w", encoding="utf-8")
        self.bytes = b""

    def text(self):
        """All that was written so far, without the escape sequences."""
        while select.select([self.master], [], [], 0)[0]:
            self.bytes += os.read(self.master, 65536)
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.bytes.decode(errors="replace"))

    def until(self, part):
        wait_for(lambda: part in self.text(), repr(part))

    @contextmanager
    def as_standard_error(self):
        with redirect_stderr(self.stream), logging_to(ScreenHandler(), "%(message)s"):
            yield


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(live, "SECONDS_BETWEEN_FRAMES", 0.2)
    screen = Screen()
    yield screen
    with suppress(OSError):
        os.close(screen.master)
    screen.stream.close()


def test_it_draws_and_leaves_the_last_frame_and_events_after_an_error(screen):
    with screen.as_standard_error():
        with pytest.raises(ZeroDivisionError), closing(Dashboard(FLAGS)) as dashboard:
            dashboard.glance(row(100), MEMBERS)
            screen.until("Return 10 ")
            log.warning("trouble\nand its second line")
            print("a stray\x07 print", file=sys.stderr)
            screen.until("and its second line")
            screen.until("a stray\\x07 print")
            dashboard.write(row(200))
            log.info("Saved %s", "far " * 30 + "away")
            raise ZeroDivisionError
        screen.until("far away")
        log.info("plain again")
        assert sys.stderr is screen.stream
    screen.until("plain again")
    last_frame = screen.text().rpartition("dungeon/trial")[2]
    assert re.search(r"Return 20 .*trouble.*far away\s+plain again\s+$", last_frame, re.DOTALL)
    assert screen.bytes.rindex(b"\x1b[?25l") < screen.bytes.index(b"Return"), "the cursor stays"


def test_a_stuck_terminal_holds_up_neither_rows_nor_logs_nor_the_exit(screen, monkeypatch):
    monkeypatch.setattr(live, "SECONDS_FOR_LAST_FRAME", 0.1)
    termios.tcflow(screen.stream, termios.TCOOFF)  # as Ctrl-S does
    with screen.as_standard_error(), closing(Dashboard(FLAGS)) as dashboard:
        for steps in range(2001):
            dashboard.glance(row(steps), MEMBERS)
            log.warning("warning %d", steps)
            print("print", file=sys.stderr, flush=True)
    assert screen.text() == ""
    termios.tcflow(screen.stream, termios.TCOON)
    screen.until("Return 200 ")
    wait_for(lambda: screen.text() and not dashboard._thread.is_alive(), "the last frame")


def test_a_terminal_that_has_gone_ends_only_the_dashboard(screen):
    with screen.as_standard_error(), closing(Dashboard(FLAGS)) as dashboard:
        dashboard.glance(row(100), MEMBERS)
        screen.until("Return")
        os.close(screen.master)
        screen.master = -1
        wait_for(lambda: not dashboard._thread.is_alive(), "the thread's end")
        dashboard.glance(row(200), MEMBERS)
        print("to nobody", file=sys.stderr)


def test_a_fault_in_drawing_gives_way_to_plain_lines(screen, monkeypatch):
    monkeypatch.setattr(layout, "draw", None)
    with screen.as_standard_error(), closing(Dashboard(FLAGS)) as dashboard:
        dashboard.glance(row(100), MEMBERS)
        screen.until("The dashboard failed")
        log.info("plain again")
        screen.until("plain again")


def test_it_appears_only_on_a_terminal_that_can_redraw(screen, tmp_path, monkeypatch):
    assert is_interactive(screen.stream)
    with (tmp_path / "log").open("w") as file:
        assert not is_interactive(file)
    monkeypatch.setenv("TERM", "dumb")
    assert not is_interactive(screen.stream)


@pytest.mark.parametrize("wanted", [True, False])
def test_a_real_peer_on_a_terminal(screen, solo, monkeypatch, wanted):
    from concurrent.futures import ThreadPoolExecutor

    from elasticrl.training import monitor

    monkeypatch.setattr(monitor, "SECONDS_BETWEEN_GLANCES", 0)
    with ThreadPoolExecutor() as pool, redirect_stderr(screen.stream):
        reader = pool.submit(screen.until, "Finished: ")
        solo.train(f"dashboard={wanted}", "total_steps=640", "local_name=ant")
        reader.result()
    text = screen.text()
    assert ("leader, this peer" in text, "steps/s, " in text) == (wanted, not wanted)
    assert "steps/s, " in (solo.savedir / "peers/ant/peer.log").read_text()


def test_plain_lines_spell_out_control_characters(capsys):
    with logging_to(ScreenHandler(), "%(message)s"):
        log.info("%s joined", "\x1b[2Jant")
    assert capsys.readouterr().err == "\\x1b[2Jant joined\n"
