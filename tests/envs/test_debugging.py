"""`breakpoint()` in an environment."""

import os
import subprocess
import sys
import time

import pytest

from tests.integration.lab import ROOT
from tests.reporting.test_dashboard import Screen
from tests.toys import Toy


class Suspect(Toy):
    age = 0

    def advance(self, action):
        self.age += 1
        time.sleep(0.003)
        if self.age == 100:
            breakpoint()
        return 1.0, False


SETTINGS = (f"env.name={__name__}:Suspect", "total_steps=1e9")


def test_it_gets_the_terminal_and_quitting_saves(lab):
    screen = Screen()
    with screen.stream as terminal:
        peer = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "elasticrl.experiment",
                "-cn",
                "debug",
                "savedir=run",
                *SETTINGS,
            ],
            cwd=lab.folder,
            env=os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        )
        try:
            screen.until("(Pdb)")
            assert "Peers" in screen.text(), "the dashboard was never shown"
            os.write(screen.master, b"p self.age * 777\n")
            screen.until("77700")
            os.write(screen.master, b"q\n")
            screen.until("Quit from the debugger")
            assert peer.wait(30) == 1
        finally:
            peer.kill()
        assert "Saved version 12 " in screen.text()


@pytest.mark.slow
def test_in_a_worker_it_says_what_to_set(lab):
    said = lab.peer("peer", *SETTINGS, "num_actor_cpus=1").wait(status=2)
    assert "num_actor_cpus=0" in said.splitlines()[-1]
