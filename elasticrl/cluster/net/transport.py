"""Key-value stores and collectives: the only module that imports `torch.distributed`.

Its calls into torch can block beyond their timeouts when the other end is frozen. Those that can
say so, and are made on threads that can be left behind.
"""

import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from elasticrl.cluster.address import Address, family_of, format_address, is_wildcard
from elasticrl.cluster.net.threads import spawn
from elasticrl.files import Spool

_ABSENT = b"\0absent"
_SLICE = timedelta(milliseconds=50)
#: Bytes of each member's message that the first pass of `Mesh.gather` carries.
_SLOT = 320
#: Gloo's timeout covers a whole broadcast, so a large one goes in pieces.
_PIECE = 4 << 20
#: Up to this many bytes in all, sending a tensor to every member beats the many steps of a ring.
_DIRECT = 1 << 20
#: Gloo's constructor cannot be interrupted, and may wait five times this for a member that died.
_CONNECT_TIMEOUT = 5.0
#: What `Mesh.all_reduce` takes. Gloo refuses other dtypes, and that would end the epoch.
SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


class LinkError(Exception):
    """The other end did not answer, or the connection broke."""


class RefusedError(LinkError):
    """Nothing listens at the address: whoever did is dead."""


@contextlib.contextmanager
def _link_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LinkError(str(error).partition("\n")[0]) from None


def probe(address: Address, timeout: float) -> tuple[str, str]:
    """Connect and hang up; returns the local and the remote IP address.

    TCPStore would retry a dead port until its timeout, printing stack traces.
    """
    try:
        with socket.create_connection(address, timeout) as connection:
            local, remote = connection.getsockname(), connection.getpeername()
    except ConnectionRefusedError:
        raise RefusedError(f"{format_address(*address)} refuses connections") from None
    except (OSError, UnicodeError) as error:
        raise LinkError(f"{format_address(*address)} cannot be reached ({error})") from None
    if local == remote:  # TCP lets a socket meet itself on a free port of its own machine.
        raise RefusedError(f"{format_address(*address)} refuses connections")
    return local[0], remote[0]


class Store:
    """A connection to a key-value store, for one thread. Blocks while a remote one is frozen."""

    def __init__(self, store: dist.TCPStore, address: Address, local_host: str) -> None:
        self._store = store
        self.address = address
        self.local_host = local_host

    @classmethod
    def serve(cls, host: str, port: int = 0) -> "Store":
        """Host a store until it is closed. Raises OSError if the address cannot be bound."""
        # Left to itself, TCPStore listens on every interface.
        listener = socket.create_server((host, port), family=family_of(host), backlog=1024)
        host, port = listener.getsockname()[:2]
        own = ("::1" if ":" in host else "127.0.0.1") if is_wildcard(host) else host
        with _link_errors():
            store = dist.TCPStore(
                own,
                port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        return cls(store, (host, port), own)

    @classmethod
    def connect(cls, address: Address, timeout: float) -> "Store":
        local, remote = probe(address, timeout)
        with _link_errors():
            store = dist.TCPStore(remote, address[1], timeout=timedelta(seconds=timeout))
        return cls(store, address, local)

    def read(self, key: str) -> bytes | None:
        # `get` would wait for a missing key. This swap changes nothing and answers at once.
        with _link_errors():
            value = self._store.compare_set(key, _ABSENT, _ABSENT)  # type: ignore[arg-type]
        return None if value == _ABSENT else value

    def write(self, key: str, value: bytes) -> None:
        with _link_errors():
            self._store.set(key, value)  # type: ignore[arg-type]

    def delete(self, key: str) -> None:
        with _link_errors():
            self._store.delete_key(key)

    def append(self, key: str, value: bytes) -> None:
        with _link_errors():
            self._store.append(key, value)  # type: ignore[attr-defined]

    def swap(self, key: str, expected: bytes, value: bytes) -> None:
        """Write the value, unless the key has changed since it was read."""
        with _link_errors():
            self._store.compare_set(key, expected, value)  # type: ignore[arg-type]

    def list_keys(self) -> list[str]:
        """Only for a store that this process hosts: torch holds the GIL while it waits."""
        with _link_errors():
            try:
                return self._store.list_keys()
            except UnicodeDecodeError as error:  # One junk key would hide all the others.
                self._store.delete_key(error.object)  # type: ignore[arg-type]
        return self.list_keys()

    def close(self) -> None:
        vars(self).pop("_store", None)


class _Rendezvous(dist.Store):
    """Lets Gloo trade addresses through two functions of ours, which sign and can give up."""

    def __init__(self, post: Callable[[str, bytes], None], fetch: Callable[[str], bytes]) -> None:
        super().__init__()
        self._post, self._fetch = post, fetch

    def set(self, key: str, value: Any) -> None:
        self._post(key, value)

    def get(self, key: str) -> bytes:
        return self._fetch(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._fetch(key)


class Mesh:
    """A Gloo group: connections between all members of one epoch, for one thread.

    A collective raises LinkError after `timeout` seconds of silence. While one waits, `watch` is
    called every 50 ms, and may raise to walk away from it. After any error, only `close` is left.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        host: str,
        timeout: float,
        post: Callable[[str, bytes], None],
        fetch: Callable[[str], bytes],
    ) -> None:
        """Connect to all other members. May block long after one has died."""
        self.rank, self.size = rank, size
        self.watch: Callable[[], None] = lambda: None
        options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = timedelta(seconds=min(timeout, _CONNECT_TIMEOUT))
        options._threads = 1
        with _link_errors():
            # Left to itself, Gloo listens on whatever the host name resolves to.
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
            rendezvous = _Rendezvous(post, fetch)
            self._group: Any = dist.ProcessGroupGloo(rendezvous, rank, size, options)
        self._group._set_default_timeout(timedelta(seconds=timeout))
        self._slots = torch.zeros((2, size, _SLOT), dtype=torch.uint8).unbind()

    def gather(self, message: bytes) -> list[bytes]:
        """Every member's message, by rank. Short ones take one pass, and others two."""
        sent, received = self._slots
        first = (len(message).to_bytes(8, "little") + message)[:_SLOT]
        sent.numpy()[:, : len(first)] = np.frombuffer(first, np.uint8)
        self._finish(self._group.alltoall_base(received, sent, [], []))
        data = received.numpy().tobytes()
        slots = [data[start : start + _SLOT] for start in range(0, len(data), _SLOT)]
        sizes = [int.from_bytes(slot[:8], "little") for slot in slots]
        if max(sizes) > _SLOT - 8:
            return self.gather_sized(message, sizes)
        return [slot[8 : 8 + size] for slot, size in zip(slots, sizes, strict=True)]

    def gather_sized(self, message: bytes, sizes: Sequence[int]) -> list[bytes]:
        """`gather` in one pass, for messages whose sizes all members know."""
        sent = torch.from_numpy(np.tile(np.frombuffer(message, np.uint8), self.size).copy())
        received = torch.empty(sum(sizes), dtype=torch.uint8)
        self._finish(self._group.alltoall_base(received, sent, sizes, [len(message)] * self.size))
        data = received.numpy().tobytes()
        return [data[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum in place. After an error the tensor holds anything, and may still be written to."""
        self._finish(self._group.allreduce([tensor]))

    def is_small(self, tensor: torch.Tensor) -> bool:
        """Whether `gather_and_sum` is the quicker way for it."""
        return tensor.nbytes * self.size <= _DIRECT

    def gather_and_sum(
        self, message: bytes, sizes: Sequence[int], tensor: torch.Tensor
    ) -> list[bytes]:
        """`gather_sized`, and `all_reduce` of a flat tensor, in one pass."""
        values, length = tensor.numpy(), tensor.nbytes
        parts = self.gather_sized(values.tobytes() + message, [length + size for size in sizes])
        first, *others = (np.frombuffer(part, values.dtype, values.size) for part in parts)
        values[:] = first
        for other in others:  # In one order, so that all ranks round alike.
            values += other
        return [part[length:] for part in parts]

    def all_reduce_halved(self, tensor: torch.Tensor) -> None:
        """`all_reduce` of a flat tensor, with bfloat16 on the wire.

        Each member adds up one share in full precision and sends it to all. So every value is
        rounded twice, however many members there are, and all end with the same bits.
        """
        for piece in tensor.split(2 * _PIECE):
            sent = torch.zeros(self.size, -(-len(piece) // self.size), dtype=torch.bfloat16)
            received = torch.empty_like(sent)
            sent.view(-1)[: len(piece)] = piece
            self._finish(self._group.alltoall_base(received, sent, [], []))
            sent[:] = received.sum(0, dtype=tensor.dtype)
            self._finish(self._group.alltoall_base(received, sent, [], []))
            piece.copy_(received.view(-1)[: len(piece)])

    def broadcast(self, frame: torch.Tensor, source: int) -> None:
        for piece in frame.split(_PIECE):
            self._finish(self._group.broadcast(piece, source))

    def send(
        self, frame: Spool | None, size: int, source: int, targets: Sequence[int]
    ) -> Spool | None:
        """From one member to some, who get it back. All must call this.

        A timed wait on Gloo's own `send` would kill the group, so each piece is an all-to-all. The
        others get one byte of it, which keeps them in step and so within their timeouts.
        """
        result = Spool(size) if self.rank in targets else None
        step = max(_PIECE // max(len(targets), 1), 1 << 16)
        for start in range(0, size if targets else 0, step):
            length = min(step, size - start)
            out = [length if frame and rank in targets else 1 for rank in range(self.size)]
            back = [
                length if result is not None and rank == source else 1 for rank in range(self.size)
            ]
            piece = frame.read(start, length) if frame else b"?"
            sent = torch.frombuffer(
                bytearray().join(piece[:count] for count in out), dtype=torch.uint8
            )
            received = torch.empty(sum(back), dtype=torch.uint8)
            self._finish(self._group.alltoall_base(received, sent, back, out))
            if result is not None:
                result.file.write(received[source : source + length].numpy().data)
        if result is not None:
            result.file.flush()
        return result

    def _finish(self, work: Any) -> None:
        # Gloo can miss a closed connection. A timed wait leaves the collective running.
        while not work.is_completed():
            try:
                work.wait(_SLICE)
                return
            except RuntimeError:
                if not work.is_completed():
                    self.watch()
        with _link_errors():
            work.wait()

    def close(self) -> None:
        """Hang up on all members, which ends their collectives too. Returns at once."""
        if hasattr(self, "_group"):
            spawn("hang-up", self._hang_up)

    def _hang_up(self) -> None:
        # Gloo's `abort` does nothing, but a receive that times out closes every connection.
        # Then the destructor runs, which waits for any work that is still in flight.
        group = vars(self).pop("_group", None)
        for rank in range(self.size):
            if group is not None and rank != self.rank:
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.zeros(1)], rank, 1).wait(timedelta(milliseconds=1))
