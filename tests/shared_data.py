"""Reference values, and the recorded games that are read in place from beside the checkout."""

import json
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared_path(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs the shared test data '{relative}' beside the checkout")
    return path


def reference(name):
    return json.loads(Path(__file__).with_name("reference").joinpath(f"{name}.json").read_text())
