import re
import subprocess
import sys

import pytest

from tests.cluster.rig import ROOT


@pytest.mark.slow
def test_the_moolib_example_learns_and_exits_cleanly():
    command = [sys.executable, "examples/moolib_loop.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"After 100 updates, it names (\d+)%", done.stdout)[1]) >= 90
