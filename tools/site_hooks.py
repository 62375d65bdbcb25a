"""MkDocs hooks, by which pages that are written for GitHub also make a site.

README.md is the home page, and its tables under "Manual" are the navigation. A file outside docs/
that a page links to is brought along.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

HOME = "index.md"
OUTSIDE = "repository/"
#: A fenced block, whose text is no link; or else the path in a relative link.
LINK = re.compile(r"^```.*?^```|(?<=\]\()(?![a-z]+:|/)(?P<path>[^)#\s]+)", re.DOTALL | re.MULTILINE)
PAGE_LINK = re.compile(r"\[([^\]]+)\]\(docs/([\w-]+\.md)\)")


def navigation(readme: str) -> list[dict]:
    """A subheading, or words with no link in a row's first cell, begin a group of pages."""
    manual = readme.partition("\n## Manual\n")[2].partition("\n## ")[0]
    entries: list[dict] = [{"Home": HOME}]
    group, seen = entries, set()
    for line in re.sub(r"^\|.*\n\|[-:| ]+$", "", manual, flags=re.MULTILINE).splitlines():
        if not line.startswith(("#", "|")):
            continue
        first = line.split("|")[1] if line.startswith("|") else line
        if "](" not in first and first.strip():
            group = []
            entries.append({first.strip("#* "): group})
        for name, page in PAGE_LINK.findall(first if "](" in first else line):
            if page not in seen:
                seen.add(page)
                group.append({name.replace("`", ""): page})
    return entries


def on_config(config: MkDocsConfig) -> None:
    config.nav = navigation((_root(config) / "README.md").read_text())


def on_files(files: Files, config: MkDocsConfig) -> None:
    root = _root(config)
    files.append(File.generated(config, HOME, abs_src_path=str(root / "README.md")))
    unread = list(files.documentation_pages())
    while unread:
        page = unread.pop()
        for link in LINK.finditer(page.content_string):
            path = _linked(page, link["path"] or "")
            uri = _on_site(path)
            if uri.startswith(OUTSIDE) and uri not in files.src_uris and (root / path).is_file():
                brought = File.generated(
                    config, uri, abs_src_path=str(root / path), inclusion=InclusionLevel.NOT_IN_NAV
                )
                files.append(brought)
                unread += [brought] if brought.is_documentation_page() else []


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def moved(link: re.Match) -> str:
        if not link["path"]:
            return link[0]
        folder = posixpath.dirname(page.file.src_uri) or "."
        return posixpath.relpath(_on_site(_linked(page.file, link["path"])), folder)

    return LINK.sub(moved, markdown)


def _root(config: MkDocsConfig) -> Path:
    return Path(config.config_file_path).parent


def _on_site(path: str) -> str:
    """Of a path from the repository's root."""
    if path == "README.md":
        return HOME
    return path.removeprefix("docs/") if path.startswith("docs/") else OUTSIDE + path


def _linked(page: File, target: str) -> str:
    """The path from the repository's root of what a page links to."""
    uri = page.src_uri
    source = uri.removeprefix(OUTSIDE) if uri == HOME or uri.startswith(OUTSIDE) else f"docs/{uri}"
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), target))
