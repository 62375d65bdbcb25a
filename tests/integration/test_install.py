"""What is installed works away from the checkout, with a compiler or without."""

import os
import site
import subprocess
import sys

import pytest

from tests.integration.lab import ROOT
from tests.manual.reader import SMALL

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
PIP = (sys.executable, "-m", "pip")
NETHACK_SMALL = ("--config-name=nethack_small", "local_peers=1", "total_steps=64")


def run(folder, *arguments, env=None):
    env = os.environ | (env or {})
    done = subprocess.run(arguments, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def commit_a_copy(folder):
    """The URL of a repository with what git would take of the working tree, committed or not."""
    run(folder, "git", "init", "--bare", "copy.git")
    git = ("git", f"--git-dir={folder}/copy.git", f"--work-tree={ROOT}")
    run(ROOT, *git, "add", ".")
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    run(ROOT, *git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=A copy")
    return f"git+{(folder / 'copy.git').as_uri()}"


def install(folder, source, env=None):
    """A Python that has it, and the folder that it went to."""
    run(folder, sys.executable, "-m", "venv", "--without-pip", "bare")
    (packages,) = folder.glob("bare/lib/*/site-packages")
    run(folder, *PIP, "install", "--no-deps", "--target", packages, source, env=env)
    # The dependencies, but not the editable install, whose own .pth file is not followed.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "bare/bin/python"
    assert str(packages) in run(folder, python, "-c", "import elasticrl; print(elasticrl.__file__)")
    return python, packages / "elasticrl"


def train(folder, python, *settings):
    small = SMALL.replace("cdgpt5_xxl_decoder=false", "") if settings == NETHACK_SMALL else SMALL
    output = run(folder, python, "-m", "elasticrl", "train", *small.split(), *settings)
    assert "Finished" in output
    return output


def test_the_wheel_trains_with_its_own_configs_and_kernel(tmp_path):
    run(tmp_path, *PIP, "wheel", "--no-deps", commit_a_copy(tmp_path))
    (wheel,) = tmp_path.glob("*.whl")
    python, package = install(tmp_path, wheel)
    # On a busy machine one peer falls behind, and is rightly warned if that costs a gradient.
    output = train(tmp_path, python, "--peers=2", "total_steps=64", "max_gradient_lag=64")
    assert "fused CPU kernel" in output
    assert "WARNING" not in output
    assert list(package.rglob("vtrace.cu"))
    assert (package / "py.typed").exists()
    output = train(tmp_path, python, *NETHACK_SMALL)
    assert "Symbolic" in output
    assert "C++ compiler" not in output


def test_from_a_git_url_without_a_compiler_it_trains_on_the_twins_and_says_so(tmp_path):
    python, package = install(tmp_path, commit_a_copy(tmp_path), {"CXX": "false"})
    assert not list(package.rglob("*.so"))
    output = train(tmp_path, python, "total_steps=16")
    assert "V-trace: plain torch" in output
    assert "C++ compiler" in output
    output = train(tmp_path, python, *NETHACK_SMALL)
    assert "Symbolic" in output
    assert "NetHack will run several times more slowly" in output
