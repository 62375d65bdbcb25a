"""A wheel built here works away from the checkout."""

import site
import subprocess
import sys

import pytest

from tests.integration.lab import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_the_wheel_trains_with_its_own_configs_and_kernel(tmp_path):
    def run(*arguments):
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "bare")
    (packages,) = tmp_path.glob("bare/lib/*/site-packages")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", packages, wheel)
    # The dependencies, but not the editable install, whose own .pth file is not followed.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    python = tmp_path / "bare/bin/python"
    assert str(packages) in run(python, "-c", "import elasticrl; print(elasticrl.__file__)")
    sizes = ("actor_batch_size=2", "batch_size=2", "virtual_batch_size=2", "total_steps=128")
    output = run(python, "-m", "elasticrl.experiment", *sizes)
    assert "fused CPU kernel" in output
    assert "WARNING" not in output
    assert "Finished" in output
    assert list(packages.rglob("vtrace.cu"))
