"""The manual describes the product as it is."""

import re
import shlex
import subprocess
import sys

import pytest

from elasticrl import cli
from tests.integration.lab import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [shlex.split(line) for line in "".join(blocks).replace("\\\n", "").splitlines()]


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


def test_the_commands_about_configuration_run(lab):
    started = [
        lab.start("peer", *words[1:], f"savedir={n}")
        for n, words in enumerate(commands("docs/configuration.md"))
    ]
    trained, printed, swept = (process.wait() for process in started)
    assert trained.count("Finished") == 1
    assert "name: CartPole-v1" in printed
    assert swept.count("Finished") == 2


def test_the_extensions_learn_together(solo):
    (words,) = commands("docs/architecture.md")
    solo.train(*words[5:], config=words[4])
    from elasticrl.saved import load_agent

    assert load_agent(solo.checkpoint).evaluate(30, greedy=True) == [1.0] * 30


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_has_an_example_and_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "elasticrl", command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "example" in done.stdout
    assert not re.search(r"\| +(torch|numpy|hydra|gymnasium)$", done.stderr, re.MULTILINE)
