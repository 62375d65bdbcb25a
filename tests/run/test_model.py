"""A few of the random sequences in `model.py`."""

import pytest


@pytest.mark.slow
def test_random_things_done_to_real_runs(lab):
    assert "8 of 8 sequences held" in lab.start("model", "-m", "tests.run.model", 0, 8).wait(0, 900)
