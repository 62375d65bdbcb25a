"""A folder has one live run: each peer leaves a lease in it, and looks at the others'."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection
from pathlib import Path

import xxhash

from elasticrl.errors import UserError, unwritable_savedir
from elasticrl.files import is_url
from elasticrl.run.fencing import require_conditional_writes
from elasticrl.run.leases import Lease, Terms, is_in_place, read_leases, seeming_alive
from elasticrl.run.retrying import patiently

log = logging.getLogger(__name__)

LEASES = ".live"
#: Seconds for which a peer that is saving on its way out is waited for.
LONGEST_WAIT_FOR_LEAVER = 120.0
#: For this long, a run that began from nothing gives way to one that arrives with a checkpoint.
PROVISIONAL_SECONDS = 600.0
#: In this long, a live peer finds a broker that has restarted.
SECONDS_TO_FIND_BROKER = 4.0


class Tenancy:
    def __init__(
        self, savedir: Path, group: str, name: str, connect: str | None, *, is_resumed: bool = False
    ) -> None:
        """Raises UserError if a peer that this one can never meet is using the folder."""
        self._savedir = savedir
        self._terms = {"group": group, "name": name, "connect": connect}
        folders = () if is_url(savedir) else (savedir / LEASES, savedir, *savedir.parents)
        self._made = list(itertools.takewhile(lambda each: not each.exists(), folders))
        try:
            patiently(lambda: require_conditional_writes(savedir), "write to", savedir)
            self.lease = Lease(savedir / LEASES, self._terms, _label(name))
        except (OSError, NotImplementedError) as error:
            raise unwritable_savedir(savedir, error) from error
        try:
            self.lease.remove_copies()
            company = seeming_alive(self._without_rivals(self._is_apart))
            # A checkpoint beside peers that have just begun from nothing proves nothing.
            until = max((each.get("provisional_until", 0) for each in company), default=0)
            until = until if is_resumed else time.time() + PROVISIONAL_SECONDS
            self.provisional_seconds = max(0.0, until - time.time())
            self.lease.amend(settled=True, provisional_until=until)
        except BaseException:
            self.close()
            raise

    def require_one_group(self, names_at_broker: Callable[[], Collection[str]]) -> None:
        """Once joined. A broker has many addresses, so only its list of peers tells it from others.

        Args:
            names_at_broker: gives the names of the other peers that this one's broker knows.
        """
        self.lease.amend(joined=(joined := time.time()))
        deadline = time.monotonic() + SECONDS_TO_FIND_BROKER

        def is_elsewhere(other: Terms) -> bool:
            if not other.get("joined", joined) < joined or self._has_same_address(other):
                return False
            while other["name"] not in names_at_broker():
                if time.monotonic() > deadline:
                    return True
                time.sleep(0.25)
            return False

        self._without_rivals(is_elsewhere, only_renewing=True)

    def shares_disk_with(self, peer: str) -> bool:
        return not peer or _label(peer) in self.lease.labels

    def announce_leaving(self) -> None:
        """So that the run's next start waits for this peer's save, and is not refused."""
        self.lease.note(leaving=True)

    def close(self) -> None:
        self.lease.close()
        with contextlib.suppress(OSError):  # a peer that was refused leaves no empty folder
            for folder in self._made:
                folder.rmdir()

    def _without_rivals(
        self, is_rival: Callable[[Terms], bool], only_renewing: bool = False
    ) -> dict[Path, Terms]:
        """The other leases, once the rivals that are leaving have gone."""
        deadline = time.monotonic() + LONGEST_WAIT_FOR_LEAVER
        while True:
            others = self.lease.others()
            suspects = self.lease.living({f: each for f, each in others.items() if is_rival(each)})
            if not (rivals := self.lease.renewing(suspects) if only_renewing else suspects):
                return others
            staying = [each for each in rivals.values() if not each.get("leaving")]
            if staying or time.monotonic() > deadline:
                rival = (staying or [*rivals.values()])[0]
                connect = rival.get("connect") or "HOST:PORT"
                raise UserError(
                    f"Another run is using {self._savedir}: the peer {rival['name']}, of the group "
                    f"'{rival['group']}'. Give this run its own savedir=FOLDER. To join that one, "
                    f"use its group and its broker, with connect={connect}."
                )
            log.info("Waiting for a peer that is leaving %s to save.", self._savedir)
            time.sleep(2)

    def _is_apart(self, other: Terms) -> bool:
        """Of two that start together, the earlier stays."""
        is_apart = other["group"] != self._terms["group"] or self._terms["connect"] is None
        return is_apart and bool(other.get("settled") or other["since"] < self.lease.since)

    def _has_same_address(self, other: Terms) -> bool:
        """Then it will find this broker, even if it is cut off from it now."""
        connect = self._terms["connect"] or ""
        is_local = connect.startswith(("127.", "localhost", "[::1]"))
        is_same = bool(connect) and other.get("connect") == connect
        return is_same and (not is_local or self.lease.shares_machine_with(other))


def has_live_peer(savedir: Path) -> bool:
    leases = read_leases(savedir / LEASES).items()
    return bool(seeming_alive({file: each for file, each in leases if is_in_place(file, each)}))


def _label(peer: str) -> str:
    return xxhash.xxh3_64_hexdigest(peer.encode(errors="replace"))
