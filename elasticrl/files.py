"""Paths as users type them, and files that are never seen half written."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

#: In a run's folder.
CHECKPOINT = "checkpoint.tar"
#: In the working directory: a link to the run that was started last.
LATEST_RUN = "latest"


def absolute(text: str) -> Path:
    """Follows `./latest`, which is about to move, but no other link: nodes may differ in those."""
    path, link = Path(os.path.abspath(os.path.expanduser(text))), Path.cwd() / LATEST_RUN
    if path.is_relative_to(link) and link.is_symlink():
        return Path(os.path.abspath(link.parent / link.readlink() / path.relative_to(link)))
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. A killed writer leaves a `.tmp`."""
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
