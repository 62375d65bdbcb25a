"""Carries elasticrl's dependencies to a node that has torch, NumPy and pytest, and no network."""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOST_BYTES = 60 << 20
#: torch's CUDA builds bring the bindings that they were made for.
ON_THE_NODE = ("torch", "numpy", "cuda-bindings", "pytest")
#: Hydra needs it, and it has no wheel. It is pure Python, so one made here serves any version.
WITHOUT_WHEEL = "antlr4-python3-runtime==4.9.*"
SOURCES = ("elasticrl", "experiment_configs", "tests", "tools")


def pack(folder: Path, python_version: str) -> str:
    """Returns what it did, in words."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["cuda"], "pytest-timeout"]
    needed = [each for each in needed if each.partition(">")[0] not in ON_THE_NODE]
    is_own = python_version == "{}.{}".format(*sys.version_info)
    builder = sys.executable if is_own else shutil.which(f"python{python_version}")
    with tempfile.TemporaryDirectory() as staged:
        _pip("wheel", "--wheel-dir", staged, WITHOUT_WHEEL)
        target = ("--python-version", python_version, "--only-binary", ":all:")
        _pip("download", "--dest", staged, "--find-links", staged, *target, *needed)
        if builder:
            _pip("wheel", "--no-deps", "--wheel-dir", staged, str(ROOT), python=builder)
        wheels = [w for w in Path(staged).iterdir() if w.name.partition("-")[0] not in ON_THE_NODE]
        if (size := sum(each.stat().st_size for each in wheels)) > MOST_BYTES:
            raise SystemExit(f"The wheels take {size >> 20} MiB, more than {MOST_BYTES >> 20}.")
        if others := {each.name for each in folder.glob("*.whl")} - {w.name for w in wheels}:
            raise SystemExit(f"{folder} has other wheels, such as {min(others)}. Give a new one.")
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in wheels:
            shutil.copy(wheel, folder)
    said = (
        f"{len(wheels)} wheels for Python {python_version} are in {folder}: {size / 2**20:.1f} MiB."
    )
    if builder:
        return said
    return (
        f"{said}\nThere is no python{python_version} on the PATH to compile elasticrl's C++ for, "
        "so NetHack will run several times more slowly."
    )


def unpack(folder: Path, target: Path) -> None:
    """Make a copy of the checkout with the wheels in it, so that nothing needs to be installed."""
    if not (wheels := sorted(folder.glob("*.whl"))):
        raise SystemExit(f"{folder} has no wheels. Fill it with --pack, where there is a network.")
    own = "cp{}{}".format(*sys.version_info)
    for wheel in wheels:
        if (abi := wheel.stem.split("-")[-2]) not in ("none", "abi3", own):
            raise SystemExit(f"{wheel.name} is for {abi}, and this Python is {own}. Pack again.")
        shutil.unpack_archive(wheel, target, "zip")
    for name in SOURCES:
        shutil.copytree(ROOT / name, target / name, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", target)


def _pip(command: str, *arguments: str, python: str = sys.executable) -> None:
    pinned = ("--quiet", "--constraint", str(ROOT / "constraints.txt"))
    pip = (sys.executable, "-m", "pip", "--python", python)
    if subprocess.call([*pip, command, *pinned, *arguments]):
        raise SystemExit(f"pip {command} failed, as it says above.")
