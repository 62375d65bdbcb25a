"""The broker's directory: how it is laid out in a store, and how to read it."""

import queue
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import xxhash

from elasticrl.cluster.address import Address, format_address, parse_address
from elasticrl.cluster.membership.notices import Notice
from elasticrl.cluster.net.codec import pack, unpack
from elasticrl.cluster.net.line import Line
from elasticrl.cluster.net.signing import Signer, load_token, looks_signed, token_path
from elasticrl.cluster.net.transport import LinkError, Store
from elasticrl.errors import UserError

T = TypeVar("T")

GREETING_KEY = "elasticrl/broker"
#: The notices' keys, a line each. Listing a frozen store's keys would freeze the whole process.
_ROSTER_KEY = "elasticrl/roster"
#: Holds the addresses at which `elasticrl doctor` asks the broker to call it back.
_CALL_KEY = "elasticrl/call"
_NOTICES = "elasticrl/notice/"


class Greeting(NamedTuple):
    """What the broker says of itself."""

    #: Seconds for which it has run. Notices are stamped with this, so no clocks need agree.
    clock: float
    #: It has run long enough for the peers of an earlier broker to have come back.
    settled: bool
    #: It listens on all interfaces.
    public: bool


class WrongTokenError(UserError):
    pass


def prefix(group: str) -> str:
    """A notice's key is this and the peer's id."""
    return f"{_NOTICES}{xxhash.xxh3_64_hexdigest(group.encode())}/"


class Directory:
    """The directory, seen through one connection."""

    def __init__(self, store: Store, signer: Signer) -> None:
        self._store, self._signer = store, signer

    @property
    def route(self) -> str:
        """This end's address."""
        return self._store.local_host

    def greeting(self) -> Greeting:
        value = self._store.read(GREETING_KEY)
        message = self._signer.verify(GREETING_KEY, value)
        if message is not None:
            return Greeting(*unpack(message))
        address = format_address(*self._store.address)
        if looks_signed(value):
            raise WrongTokenError(
                f"The broker at {address} has another token. If it is yours, copy the token file "
                f"from its machine to {token_path()}, or give both the same ELASTICRL_TOKEN. "
                "If not, start your own broker on another port."
            )
        raise LinkError(f"what listens at {address} is not an elasticrl broker")

    def post(self, key: str, value: Any) -> None:
        self._store.write(key, self._signer.sign(key, pack(value)))

    def post_notice(self, key: str, notice: Notice, clock: float) -> None:
        self.post(key, (clock, notice.to_plain()))
        if key not in self._roster():
            self._store.append(_ROSTER_KEY, f"\n{key}\n".encode())

    def ask_for_call(self, addresses: list[Address]) -> None:
        self.post(_CALL_KEY, addresses)

    def take_call(self) -> list[Address]:
        """For the broker only. Only a holder of the token can make it connect anywhere."""
        if (value := self._store.read(_CALL_KEY)) is None:
            return []
        self._store.delete(_CALL_KEY)
        message = self._signer.verify(_CALL_KEY, value)
        return [(host, port) for host, port in unpack(message)] if message else []

    def entries(
        self, clock: float, under: str = _NOTICES, skip: Collection[str] = ()
    ) -> list[tuple[Notice, float]]:
        """The entries with this prefix, but for those of the peers whose ids are in `skip`."""
        keys = [key for key in sorted(self._roster()) if key.startswith(under)]
        found = (self._entry(key, clock) for key in keys if key.rpartition("/")[2] not in skip)
        return [entry for entry in found if entry is not None]

    def sweep(self, clock: float, lifetime: float) -> None:
        """Delete junk and old notices. For the broker only."""
        roster, kept = self._store.read(_ROSTER_KEY), []
        for key in set(self._store.list_keys()) - {GREETING_KEY, _ROSTER_KEY}:
            entry = self._entry(key, clock)
            if entry is None or entry[1] > lifetime:
                self._store.delete(key)
            else:
                kept.append(key)
        if roster:
            self._store.swap(_ROSTER_KEY, roster, "\n".join(kept).encode())

    def _roster(self) -> set[str]:
        return set((self._store.read(_ROSTER_KEY) or b"").decode(errors="replace").split("\n"))

    def _entry(self, key: str, clock: float) -> tuple[Notice, float] | None:
        """A notice and its age in seconds; None for junk, or for what this release cannot read."""
        message = self._signer.verify(key, self._store.read(key))
        if message is None or not key.startswith(_NOTICES):
            return None
        try:
            stamp, plain = unpack(message)
            return Notice.from_plain(plain), max(clock - stamp, 0.0)
        except (TypeError, ValueError):
            return None


def ask_broker(address: str, timeout: float, question: Callable[[Directory], T]) -> T:
    target, signer = parse_address(address), Signer(load_token())
    answers: queue.SimpleQueue[T | WrongTokenError] = queue.SimpleQueue()

    def visit(store: Store) -> None:
        try:
            answers.put(question(Directory(store, signer)))
        except WrongTokenError as error:
            answers.put(error.with_traceback(None))

    line = Line(lambda: Store.connect(target, timeout), visit, 0.1, notify=lambda: None)
    try:
        answer = answers.get(timeout=timeout)
    except queue.Empty:
        raise no_broker(address, timeout, line.error) from None
    finally:
        line.close()
    if isinstance(answer, WrongTokenError):
        raise answer
    return answer


def no_broker(address: str, waited: float, error: Exception | None) -> UserError:
    cause = error or "something listens there, but it is frozen or is not an elasticrl broker"
    return UserError(
        f"No broker answered at {address} within {waited:g} s: {cause}. Check the address, or "
        "start one there with: python -m elasticrl.broker HOST:PORT"
    )


def check_broker(address: str, timeout: float = 2.0) -> None:
    """Raise UserError unless a broker with this peer's token answers within `timeout` seconds."""
    ask_broker(address, timeout, Directory.greeting)


def read_directory(address: str, timeout: float = 2.0) -> dict[str, Any]:
    """Who a broker knows: `{"uptime": seconds, "groups": {name: [peer, ...]}}`.

    A peer is a dict of `name`, `address`, `phase`, `is_leader`, `version`, `steps`, `run_id`,
    `last_heard` (seconds ago) and `info`. One that died is listed for up to a minute.
    """

    def read(directory: Directory) -> dict[str, Any]:
        clock = directory.greeting().clock
        groups: dict[str, list[dict[str, Any]]] = {}
        for notice, age in sorted(directory.entries(clock), key=lambda entry: entry[0].card.name):
            groups.setdefault(notice.group, []).append(
                {
                    "name": notice.card.name,
                    "address": format_address(*notice.card.address),
                    "phase": str(notice.phase),
                    "is_leader": notice.is_leader,
                    "version": notice.version,
                    "steps": notice.steps,
                    "run_id": notice.run_id,
                    "last_heard": age,
                    "info": dict(notice.info),
                }
            )
        return {"uptime": clock, "groups": groups}

    return ask_broker(address, timeout, read)
