"""Small files by which processes that share a folder know of one another, and of their deaths.

No lock is used, since many cluster file systems lack them and a dead node never lets go of one.
"""

import contextlib
import json
import os
import platform
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from elasticrl.files import entries, is_url, remove, replacing
from elasticrl.run.retrying import may_pass, patiently

#: Seconds between renewals, in a folder and in an object store.
RENEWAL, RENEWAL_BY_URL = 1.5, 5.0
#: A lease from another machine is dead once it has missed this many.
MISSED_RENEWALS = 3
#: Or at once, if it is older than this by the two machines' clocks.
CERTAINLY_DEAD = 120.0
Terms = dict[str, Any]


class Lease:
    """Held, and renewed by a thread, until it is closed."""

    def __init__(self, folder: Path, terms: Terms, label: str = "") -> None:
        """`label` begins its file's name, where `labels` shows it to others without a read."""
        #: Called on that thread when the file has been deleted, and made again.
        self.on_loss: Callable[[], None] = lambda: None
        #: Of the other leases in the folder, at the last renewal.
        self.labels: set[str] = set()
        self._folder = folder
        self._file = folder / f"{label}.{uuid.uuid4().hex}.json"
        self._renewal = RENEWAL_BY_URL if is_url(folder) else RENEWAL
        self._terms: Terms = terms | {
            "machine": _machine(),
            "pid": os.getpid(),
            "since": time.time(),
            "folder": _place(folder),
        }
        self._terms["born"] = _birth(os.getpid())
        self._writing, self._closing = threading.Lock(), threading.Event()
        self._wake = threading.Event()
        self.amend()
        self._thread = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._thread.start()

    @property
    def since(self) -> float:
        return float(self._terms["since"])

    def amend(self, **terms: Any) -> None:
        self._terms = self._terms | terms
        patiently(self._write, "write to", self._folder.parent)

    def note(self, **terms: Any) -> None:
        """`amend`, without waiting for the storage."""
        self._terms = self._terms | terms
        self._wake.set()

    def others(self) -> dict[Path, Terms]:
        """Alive or not."""
        return {
            f: each for f, each in read_leases(self._folder).items() if f.name != self._file.name
        }

    def living(self, leases: dict[Path, Terms]) -> dict[Path, Terms]:
        """Those of them whose holders are alive. The files of the dead are removed."""
        verdicts = {file: _is_alive(file, terms) for file, terms in leases.items()}
        alive = {file: terms for file, terms in leases.items() if verdicts[file]}
        alive |= self.renewing({f: each for f, each in leases.items() if verdicts[f] is None})
        for file in leases.keys() - alive.keys():
            with _whatever_the_storage_does():
                remove(file)
        return alive

    def renewing(self, leases: dict[Path, Terms]) -> dict[Path, Terms]:
        """Those of them that are renewed while this waits."""
        doubtful = dict(leases)
        renewed: dict[Path, Terms] = {}
        deadline = time.monotonic() + MISSED_RENEWALS * self._renewal
        while doubtful and time.monotonic() < deadline:
            time.sleep(0.25)
            for file, before in list(doubtful.items()):
                if (now := _read(file)) != before:
                    del doubtful[file]
                    renewed |= {file: now} if now else {}
        return renewed

    def remove_copies(self) -> None:
        """Of leases that came along when a live folder was copied or moved."""
        self.living({f: each for f, each in self.others().items() if not is_in_place(f, each)})

    def shares_machine_with(self, other: Terms) -> bool:
        return bool(other["machine"] == self._terms["machine"])

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(self._renewal)
        with _whatever_the_storage_does():
            remove(self._file)

    def _write(self) -> None:
        with self._writing:
            if not is_url(self._folder):  # where this would try to make a bucket
                self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._file, synced=False) as file:
                file.write(json.dumps(self._terms | {"renewed": time.time()}).encode())

    def _renew(self) -> None:
        while True:
            with _whatever_the_storage_does():
                names = [file.name for file in entries(self._folder)]
                self.labels = {name.partition(".")[0] for name in names if name != self._file.name}
                self._write()
                if self._file.name not in names:
                    self.on_loss()
            self._wake.wait(self._renewal)
            self._wake.clear()
            if self._closing.is_set():
                return


def read_leases(folder: Path) -> dict[Path, Terms]:
    files = patiently(lambda: entries(folder), "list", folder)
    return {file: terms for file in files if file.suffix == ".json" and (terms := _read(file))}


def seeming_alive(leases: dict[Path, Terms]) -> list[Terms]:
    """Without waiting to be sure."""
    recent = ((f, each) for f, each in leases.items() if time.time() - each["renewed"] < 10)
    return [each for file, each in recent if _is_alive(file, each) is not False]


@contextlib.contextmanager
def _whatever_the_storage_does() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or may_pass(error)):
            raise


def _read(file: Path) -> Terms | None:
    try:
        return dict(json.loads(patiently(file.read_bytes, "read", file)))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _is_alive(file: Path, terms: Terms) -> bool | None:
    """None if only time can tell."""
    if terms["machine"] == _machine():
        return _birth(terms["pid"]) == terms["born"] and (is_in_place(file, terms) or None)
    return False if time.time() - terms["renewed"] > CERTAINLY_DEAD else None


def is_in_place(file: Path, terms: Terms) -> bool:
    """False for a copy, but also where its holder has the folder mounted elsewhere."""
    return terms.get("folder") in (None, _place(file.parent))


def _place(folder: Path) -> str:
    return str(folder) if is_url(folder) else os.path.realpath(folder)


def _machine() -> str:
    """Equal only where process ids mean the same: containers share a kernel, and not those."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{platform.node()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"


def _birth(pid: int) -> str | None:
    """The tick at which it began, which tells it from a later process of that id; None if dead."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == b"Z" else fields[18].decode()
