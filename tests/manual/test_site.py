"""`make docs`, which `make test` runs on the manual, on a small manual with known faults."""

import shutil
import subprocess
import sys

from tests.integration.lab import ROOT
from tools.site_hooks import navigation

README = """# Home

See [a part](docs/first.md#a-b--c) and [the notice](NOTICE.md).

## Manual

| Page | Topic |
|---|---|
| **Begin** | |
| [First](docs/first.md) | Before [the second](docs/second.md) |

### Go on

| Page | Topic |
|---|---|
| [Second](docs/second.md) | The rest |
"""
FILES = {
    "README.md": README,
    "NOTICE.md": "# Notice\n\nOn [the example](examples/loop.py).",
    "examples/loop.py": "pass",
    "docs/first.md": "# First\n\n## `a` b & c\n\n```mermaid\ngraph LR\n```\n",
    "docs/second.md": "# Second\n\n[Back](../README.md#manual)\n\n```\nruns[0](../x)\n```\n",
}


def build(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    shutil.copy(ROOT / "mkdocs.yml", folder)
    (folder / "tools").symlink_to(ROOT / "tools")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_readme_gives_the_navigation():
    assert navigation(README) == [
        {"Home": "index.md"},
        {"Begin": [{"First": "first.md"}]},
        {"Go on": [{"Second": "second.md"}]},
    ]


def test_what_works_on_github_works_on_the_site(tmp_path):
    built, site = build(tmp_path, FILES), tmp_path / "build/site"
    assert built.returncode == 0, built.stderr
    assert 'href="first.html#a-b--c"' in (site / "index.html").read_text()
    assert '<div class="mermaid">graph LR' in (site / "first.html").read_text()
    assert "runs[0](../x)" in (site / "second.html").read_text()
    assert (site / "repository/examples/loop.py").read_text() == "pass"


def test_each_fault_is_named_and_fails_the_build(tmp_path):
    faulty = "[a](lost.md) [b](first.md#gone) [c](../examples/missing.py)"
    built = build(tmp_path, FILES | {"docs/unlisted.md": faulty})
    assert built.returncode == 1
    assert "with 4 warnings" in built.stdout + built.stderr
    for fault in ("- unlisted.md", "lost.md", "#gone", "missing.py"):
        assert fault in built.stderr
