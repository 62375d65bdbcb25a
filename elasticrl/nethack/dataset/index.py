"""Remembers what each file of a dataset holds, so that it is read only once.

The index is a folder of shards. A shard is written under a temporary name, renamed, and never
changed, so any number of peers may read and add at once on any file system. The lock only saves
them from doing the same work twice. docs/datasets.md has the format.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import struct
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

from elasticrl.files import replacing
from elasticrl.nethack.dataset.folder import File

log = logging.getLogger(__name__)

#: Part of the shard folder's name. Raise it when a shard's layout or a scan's result changes.
FORMAT = 1
#: A preempted peer loses at most about this much indexing.
SAVE_SECONDS = 20.0
#: How long to wait for a lock whose holder adds no shard.
PATIENCE_SECONDS = 120.0

_PREFIX = struct.Struct("<QI")  # The table's length and CRC-32.
_FILES_AT_ONCE = 64

#: Gives a file's facts, fit for JSON, and bytes that are to stay on disk until needed.
Reader = Callable[[Path], tuple[Any, bytes]]


class Blob(NamedTuple):
    """Bytes kept in a shard."""

    shard: Path
    offset: int
    length: int
    crc: int

    def read(self) -> bytes | None:
        """The bytes, or None if the shard is gone or damaged."""
        with contextlib.suppress(OSError), self.shard.open("rb") as file:
            file.seek(self.offset)
            data = file.read(self.length)
            return data if zlib.crc32(data) == self.crc else None
        return None


class Entry(NamedTuple):
    facts: Any
    blob: Blob | None


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


class Index:
    """What is known of the files under `root`. With no `location`, nothing is kept on disk."""

    def __init__(self, root: Path, location: Path | None, threads: int) -> None:
        self._root = root
        self._folder = location / f"v{FORMAT}-{digest(str(root))}" if location else None
        self._threads = threads
        self._entries: dict[File, Entry] = {}
        self._loaded: set[str] = set()
        self._warned = False
        self._load_new_shards()

    def look_up(self, files: Sequence[File], read: Reader) -> dict[File, Entry | OSError]:
        """An entry for each file, reading only those that are new or have changed."""
        errors: dict[File, OSError] = {}
        if self._unknown(files):
            with self._turn(files):
                self._load_new_shards()
                errors = self._add(self._unknown(files), read)
        return {file: errors.get(file) or self._entries[file] for file in files}

    def _unknown(self, files: Sequence[File]) -> list[File]:
        return [file for file in files if file not in self._entries]

    def _add(self, files: list[File], read: Reader) -> dict[File, OSError]:
        errors = {}
        unsaved: dict[File, tuple[Any, bytes]] = {}
        saved_at = time.monotonic()
        if files:
            log.info("Indexing %d files in %s, from %r", len(files), self._root, files[0].name)
        pool = ThreadPoolExecutor(self._threads, thread_name_prefix="ttyrec-index")
        try:
            for start in range(0, len(files), _FILES_AT_ONCE):
                group = files[start : start + _FILES_AT_ONCE]
                results = [pool.submit(read, self._root / file.name) for file in group]
                for count, (file, result) in enumerate(zip(group, results, strict=True), start + 1):
                    try:
                        unsaved[file] = result.result()
                    except OSError as error:  # Not remembered, since it may pass.
                        errors[file] = error
                    if time.monotonic() - saved_at > SAVE_SECONDS:
                        self._save(unsaved)
                        unsaved, saved_at = {}, time.monotonic()
                        log.info("Indexed %d of %d files in %s", count, len(files), self._root)
        finally:
            pool.shutdown(cancel_futures=True)
            self._save(unsaved)
        return errors

    def _save(self, results: dict[File, tuple[Any, bytes]]) -> None:
        if not results:
            return
        rows, blobs = [], bytearray()
        for file, (facts, blob) in results.items():
            rows.append([*file, facts, len(blobs), len(blob), zlib.crc32(blob)])
            blobs += blob
        table = json.dumps(rows, separators=(",", ":")).encode()
        shard = None
        if self._folder:
            try:
                path = self._folder / f"{uuid.uuid4().hex}.shard"
                with replacing(path) as draft:
                    draft.write(_PREFIX.pack(len(table), zlib.crc32(table)) + table + blobs)
                self._loaded.add(path.name)
                shard = path
            except OSError as error:
                self._warn_unwritable(error)
        self._take(table, shard)

    def _take(self, table: bytes, shard: Path | None) -> None:
        start = _PREFIX.size + len(table)
        for name, size, mtime_ns, facts, offset, length, crc in json.loads(table):
            blob = Blob(shard, start + offset, length, crc) if shard and length else None
            self._entries[File(name, size, mtime_ns)] = Entry(facts, blob)

    def _load_new_shards(self) -> bool:
        """Returns whether there were any."""
        if not self._folder:
            return False
        try:
            names = {name for name in os.listdir(self._folder) if name.endswith(".shard")}
        except OSError:
            return False
        new = sorted(names - self._loaded)
        self._loaded.update(new)
        for name in new:
            shard = self._folder / name
            try:
                self._take(_read_table(shard), shard)
            except OSError as error:
                log.warning("Cannot read %s (%s); its files are indexed again", shard, error)
            except (ValueError, struct.error):
                log.warning("%s is damaged; its files are indexed again", shard)
                with contextlib.suppress(OSError):
                    shard.unlink()
        return bool(new)

    @contextlib.contextmanager
    def _turn(self, files: Sequence[File]) -> Iterator[None]:
        """Wait while another process indexes. The lock goes when its holder dies."""
        with contextlib.ExitStack() as stack:
            if self._folder:
                try:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    lock = stack.enter_context((self._folder / "lock").open("ab"))
                except OSError as error:
                    self._warn_unwritable(error)
                else:
                    self._wait_for(lock, files)
            yield

    def _wait_for(self, lock: IO[bytes], files: Sequence[File]) -> None:
        progress_at = time.monotonic()
        told_at = progress_at - SAVE_SECONDS + 1
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.2)
            except OSError:  # A file system without locks.
                return
            now = time.monotonic()
            if self._load_new_shards():
                if not self._unknown(files):
                    return
                progress_at = now
            if now - progress_at > PATIENCE_SECONDS:
                log.warning("The process that indexes %s seems stuck; not waiting", self._root)
                return
            if now - told_at > SAVE_SECONDS:
                log.info("Waiting for another process to index %s", self._root)
                told_at = now

    def _warn_unwritable(self, error: OSError) -> None:
        if not self._warned:
            log.warning(
                "Cannot write the index in %s (%s), so the games are read again at each start. "
                "Set db_filename to a place that can be written.",
                self._folder,
                error.strerror,
            )
        self._warned = True


def _read_table(shard: Path) -> bytes:
    with shard.open("rb") as file:
        length, crc = _PREFIX.unpack(file.read(_PREFIX.size))
        table = file.read(min(length, os.fstat(file.fileno()).st_size))
    if zlib.crc32(table) != crc:
        raise ValueError("wrong checksum")
    return table
