"""The manual describes the product as it is."""

import re
import subprocess
import sys
import tomllib

import pytest

from elasticrl import registry
from elasticrl.config import load_config
from elasticrl.config.composing import readers
from elasticrl.config.values import key_types
from elasticrl.stats import STANDARD
from elasticrl.training.timing import PHASES
from tests.integration.lab import ROOT
from tests.manual.reader import PAGES


def test_the_config_reference_matches_the_dataclasses():
    subprocess.run([sys.executable, ROOT / "tools/config_reference.py", "--check"], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_tools_and_extras_that_it_names_exist():
    text = "".join(page.read_text() for page in PAGES)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert set(",".join(re.findall(r"pip install -e .\.\[(.*?)]", text)).split(",")) <= set(extras)
    paths = set(re.findall(r"\b(?:tools|examples|tests)/[\w/]+\.\w+", text))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_other_trainers_settings_map_to_keys_that_exist():
    page = (ROOT / "docs/migrating.md").read_text()
    ours = re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| (.*?) \|", page, re.MULTILINE)))
    keys = {*key_types(type(load_config())), *readers()}
    assert len(ours) > 40
    assert [setting for setting in ours if setting.partition("=")[0] not in keys] == []
    for setting in ours:
        if "=" in setting:
            load_config(
                "cartpole", None, [setting], among_others=True
            )  # which refuses an impossible value


def test_every_statistic_and_phase_is_explained():
    page = (ROOT / "docs/monitoring.md").read_text()
    names = [*STANDARD, *(f"time/{phase}" for phase in PHASES)]
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("command", registry.names("commands"))
def test_help_has_an_example_and_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "elasticrl", command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "example" in done.stdout
    assert not re.search(r"\| +(torch|numpy|hydra|gymnasium)$", done.stderr, re.MULTILINE)
