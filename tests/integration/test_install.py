"""What is installed works away from the checkout, with a compiler or without."""

import os
import site
import subprocess
import sys

import pytest

from tests.integration.lab import ROOT
from tests.manual.reader import SMALL

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(folder, *arguments, env=None):
    env = os.environ | (env or {})
    done = subprocess.run(arguments, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def install_a_wheel(folder, env=None):
    """A Python that has it, and the folder that it went to."""
    pip = (sys.executable, "-m", "pip")
    run(folder, *pip, "wheel", "--no-deps", f"-Cbuild-dir={folder}/build", ROOT, env=env)
    (wheel,) = folder.glob("*.whl")
    run(folder, sys.executable, "-m", "venv", "--without-pip", "bare")
    (packages,) = folder.glob("bare/lib/*/site-packages")
    run(folder, *pip, "install", "--no-deps", "--target", packages, wheel)
    # The dependencies, but not the editable install, whose own .pth file is not followed.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "bare/bin/python"
    assert str(packages) in run(folder, python, "-c", "import elasticrl; print(elasticrl.__file__)")
    return python, packages / "elasticrl"


def train(folder, python, *settings):
    output = run(folder, python, "-m", "elasticrl", "train", *SMALL.split(), *settings)
    assert "Finished" in output
    return output


def test_the_wheel_trains_with_its_own_configs_and_kernel(tmp_path):
    python, package = install_a_wheel(tmp_path)
    output = train(tmp_path, python, "--peers=2", "total_steps=64")
    assert "fused CPU kernel" in output
    assert "WARNING" not in output
    assert list(package.rglob("vtrace.cu"))
    assert (package / "py.typed").exists()


def test_without_a_compiler_it_trains_on_the_twins_and_says_so(tmp_path):
    python, package = install_a_wheel(tmp_path, {"CXX": "false"})
    assert not list(package.rglob("*.so"))
    output = train(tmp_path, python, "total_steps=16")
    assert "V-trace: plain torch" in output
    assert "C++ compiler" in output
