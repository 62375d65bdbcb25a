"""Gives each rival a virtual environment of its own, with pinned packages from PyPI.

Behind its own packages, each environment sees those of the running one. So every trainer uses the
very same torch, NumPy, Gymnasium and games, and since pip resolves no dependencies, it can bring
no other. That is newer NumPy and Gymnasium than two of the rivals declare; they run on them.
"""

import os
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from .measure import BenchmarkError

PINS = {
    "sb3": ("stable-baselines3==2.9.2",),
    "sample-factory": (
        "sample-factory==2.1.1",
        "colorlog==6.12.0",
        "faster-fifo==1.5.2",
        "signal-slot-mp==1.0.5",
        "tensorboardx==2.6.5",
        "threadpoolctl==3.8.0",
    ),
    "pufferlib": (
        "gym==0.23.0",
        "gym-notices==0.1.0",
        "opt-einsum==3.4.0",
        "pyro-api==0.1.2",
        "pyro-ppl==1.9.2",
        "rich-argparse==1.8.0",
        "tqdm==4.70.2",
    ),
}
PUFFERLIB = "pufferlib==3.0.0"

#: Its advantage kernel, and its cart-pole.
BUILD_EXTENSIONS = """
import numpy
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
source, flags = "pufferlib/extensions/pufferlib.cpp", ["-O3", "-g0"]
kernel = CppExtension("pufferlib._C", [source], extra_compile_args=flags)
setup(name="kernel", packages=[], ext_modules=[kernel], cmdclass={"build_ext": BuildExtension})
name = "pufferlib.ocean.cartpole.binding"
game = Extension(
    name, [name.replace(".", "/") + ".c"], [numpy.get_include()], extra_compile_args=flags
)
setup(name="game", packages=[], ext_modules=[game])
"""
#: Stands in for raylib, with which the cart-pole only draws.
NO_DRAWING = "typedef struct { int r, g, b, a; } Color;\n" + "".join(
    f"#define {name}(...) 0\n"
    for name in (
        *("InitWindow", "SetTargetFPS", "CloseWindow", "IsKeyDown", "IsKeyPressed"),
        *("ToggleFullscreen", "BeginDrawing", "EndDrawing", "ClearBackground"),
        *("DrawLine", "DrawLineEx", "DrawRectangle", "DrawText"),
    )
)


def release(rival: str) -> str:
    return PUFFERLIB if rival == "pufferlib" else PINS[rival][0]


def install(rival: str, cache: Path) -> Path:
    """The rival's Python. An environment is kept for as long as its pins and our torch stay."""
    home = cache / rival
    python, stamp = home / "bin/python", home / "installed.txt"
    built = BUILD_EXTENSIONS if rival == "pufferlib" else ""
    wanted = "\n".join(
        [release(rival), *PINS[rival], sys.prefix, metadata.version("torch") + built]
    )
    if stamp.exists() and stamp.read_text() == wanted:
        return python
    print(f"Installing {release(rival)} into {home}", file=sys.stderr)
    venv.create(home, clear=True, symlinks=True)
    [packages] = home.glob("lib/python*/site-packages")
    _run(_pip(python, "install", "--no-deps", *PINS[rival]))
    unpacked = _unpack_pufferlib(python, packages) if rival == "pufferlib" else None
    shared = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (packages / "shared.pth").write_text("".join(shared))
    if unpacked:
        _run([python, "-c", BUILD_EXTENSIONS, "build_ext", "--inplace"], cwd=packages)
        _run([python, "-m", "compileall", "-ql", unpacked])
    find_torch = "from importlib.util import find_spec; print(find_spec('torch').origin)"
    if _run([python, "-c", find_torch]) != _run([sys.executable, "-c", find_torch]):
        raise BenchmarkError(f"{home} has a torch of its own. Remove it from the pins.")
    stamp.write_text(wanted)
    return python


def _unpack_pufferlib(python: Path, packages: Path) -> Path:
    """Copy in the unchanged package, without running its setup.py.

    PyPI has only its source, whose setup.py downloads raylib and Box2D from GitHub, even under
    `pip download`. Only PufferLib's own games need those. So pip is run where there is no
    setuptools: it fetches and unpacks the source, and then fails before it can run any of it.
    """
    with tempfile.TemporaryDirectory() as scratch:
        command = _pip(python, "download", "--no-deps", "--no-build-isolation", "--no-clean")
        environment = {**os.environ, "TMPDIR": scratch, "PYTHONPATH": ""}
        result = subprocess.run(
            [*command, PUFFERLIB], env=environment, cwd=scratch, capture_output=True, text=True
        )
        found = list(Path(scratch).glob("*/*/pufferlib/pufferl.py"))
        if not found:
            raise BenchmarkError(f"pip did not unpack {PUFFERLIB}:\n{result.stderr[-2000:]}")
        games = shutil.ignore_patterns("ocean", "resources")
        copy = shutil.copytree(found[0].parent, packages / "pufferlib", ignore=games)
        shutil.copytree(found[0].parent / "ocean/cartpole", copy / "ocean/cartpole")
        shutil.copy(found[0].parent / "ocean/env_binding.h", copy / "ocean")
        (copy / "ocean/cartpole/raylib.h").write_text(NO_DRAWING)
        return copy


def _pip(python: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "pip", "--python", str(python), *arguments]


def _run(command: list, cwd: Path | None = None) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        words = " ".join(map(str, command))
        raise BenchmarkError(f"`{words}` failed:\n{(result.stdout + result.stderr)[-2000:]}")
    return result.stdout
