"""All scenarios, side by side on one real SLURM, since they mostly wait."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.slurm import gated, submissions, with_idlers, with_peers
from tests.slurm.site import Site, why_unavailable


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(why_unavailable() is not None, reason=why_unavailable() or "")
def test_preemption_in_all_its_forms(lab):
    pytest.importorskip("submitit", reason="hydra-submitit-launcher is not installed")
    with contextlib.closing(Site(lab, nodes=14)) as site:
        site.broker = lab.broker()
        settings = [f"connect={site.broker.address}", *gated.settings(lab.folder / "shut", 10**9)]
        site.run_settings = ["--config-name=debug", f"savedir={lab.savedir}", *settings]
        steady = lab.peer("steady", *settings)
        failures = _play(site, with_peers.SCENARIOS + with_idlers.SCENARIOS + submissions.SCENARIOS)
    for file in sorted(lab.folder.glob("**/*.out")):
        print(f"--- {file}\n{file.read_text(errors='replace')[-2000:]}")  # shown on a failure
    if failures:
        raise ExceptionGroup("scenarios failed", failures)
    steady.stop()


def _play(site, scenarios):
    def failure_of(scenario):
        folder, began = site.lab.folder / scenario.__name__, time.monotonic()
        folder.mkdir()
        try:
            scenario(site, folder)
        except Exception as error:
            error.add_note(f"in the scenario {scenario.__name__}")
            return error
        print(f"{scenario.__name__} passed in {time.monotonic() - began:.0f} s")
        return None

    with ThreadPoolExecutor(len(scenarios)) as pool:
        return list(filter(None, pool.map(failure_of, scenarios)))
