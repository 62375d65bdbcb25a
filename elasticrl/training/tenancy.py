"""A folder has one live run: each peer leaves a lease in it, and looks at the others'."""

import logging
import time

import xxhash

from elasticrl.checkpoint.fencing import require_conditional_writes
from elasticrl.checkpoint.leases import Lease, Terms
from elasticrl.checkpoint.retrying import patiently
from elasticrl.cluster.address import parse_address
from elasticrl.config import Config
from elasticrl.errors import UserError, unwritable_savedir
from elasticrl.files import as_path
from elasticrl.reporting.config import group_name

log = logging.getLogger(__name__)

#: Seconds for which a peer that is saving on its way out is waited for.
LONGEST_WAIT_FOR_LEAVER = 120.0
#: For this long, a run that began from nothing gives way to one that arrives with a checkpoint.
PROVISIONAL_SECONDS = 600.0


class Tenancy:
    def __init__(self, config: Config, *, is_resumed: bool = False) -> None:
        """Raises UserError if a peer that this one can never meet is using the folder."""
        self._savedir = as_path(config.savedir)
        self._hosts_broker = config.connect is None
        is_fixed = config.connect and not config.connect.startswith("@")
        port = parse_address(str(config.connect))[1] if is_fixed else None
        self._terms = {"group": group_name(config), "port": port, "name": config.local_name}
        try:
            patiently(
                lambda: require_conditional_writes(self._savedir), f"write to {self._savedir}"
            )
            self.lease = Lease(self._savedir / ".live", self._terms, _label(config.local_name))
        except OSError as error:
            raise unwritable_savedir(self._savedir, error) from error
        try:
            # A checkpoint beside peers that have just begun from nothing proves nothing.
            until = max((each.get("provisional_until", 0) for each in self._company()), default=0)
            until = until if is_resumed else time.time() + PROVISIONAL_SECONDS
            self.provisional_seconds = max(0.0, until - time.time())
            self.lease.amend(settled=True, provisional_until=until)
        except BaseException:
            self.close()
            raise

    def shares_disk_with(self, peer: str) -> bool:
        return not peer or _label(peer) in self.lease.labels

    def announce_leaving(self) -> None:
        """So that the run's next start waits for this peer's save, and is not refused."""
        self.lease.note(leaving=True)

    def close(self) -> None:
        self.lease.close()

    def _company(self) -> list[Terms]:
        deadline = time.monotonic() + LONGEST_WAIT_FOR_LEAVER
        while True:
            others = self.lease.others()
            rivals = self.lease.living(
                {f: each for f, each in others.items() if self._is_rival(each)}
            )
            if not rivals:
                return self.lease.seeming_alive(others)
            staying = [each for each in rivals.values() if not each.get("leaving")]
            if staying or time.monotonic() > deadline:
                rival = (staying or [*rivals.values()])[0]
                raise UserError(
                    f"Another run is using {self._savedir}: the peer {rival['name']}, of the group "
                    f"'{rival['group']}'. Give this run its own savedir. To join that one, use its "
                    "group and its broker, with connect=HOST:PORT."
                )
            log.info("Waiting for a peer that is leaving %s to save.", self._savedir)
            time.sleep(2)

    def _is_rival(self, other: Terms) -> bool:
        """Of two that start together, the earlier stays. A broker has many names, but one port."""
        ports = {other["port"], self._terms["port"]} - {None}
        is_apart = other["group"] != self._terms["group"] or len(ports) > 1 or self._hosts_broker
        return is_apart and bool(other.get("settled") or other["since"] < self.lease.since)


def _label(peer: str) -> str:
    return xxhash.xxh3_64_hexdigest(peer.encode(errors="replace"))
