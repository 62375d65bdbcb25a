"""HOST:PORT addresses, and which of this machine's to give to other peers."""

import contextlib
import ipaddress
import os
import re
import socket
from pathlib import Path

import psutil

from elasticrl.errors import UserError

Address = tuple[str, int]

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+(?:%\w+)?)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]+)")


def parse_address(text: str) -> Address:
    """Split "host:port" or "[::1]:port"."""
    match = _ADDRESS.fullmatch(str(text).strip())
    if match is None or int(match["port"]) > 65535:
        raise UserError(
            f"'{text}' is not an address. Write HOST:PORT, with a port up to 65535: "
            "127.0.0.1:4431, node7:4431 or [::1]:4431."
        )
    return match["v6"] or match["host"], int(match["port"])


def resolve_address(text: str) -> str:
    """HOST:PORT as it is, or the one that `@FILE` holds now."""
    if text.startswith("@"):
        try:
            text = Path(os.path.expanduser(text[1:])).read_text(errors="replace").strip()
        except OSError as error:
            raise UserError(
                f"Cannot read the broker's address from {text[1:]}: {error.strerror}."
            ) from error
    parse_address(text)
    return text


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def reachable_host(route: str, broker_is_public: bool) -> str:
    """The address to advertise, given the local end `route` of a connection to the broker.

    A broker that listens on all interfaces may introduce remote peers, to which the loopback
    address of a peer on the broker's own machine is of no use.
    """
    if not (broker_is_public and ipaddress.ip_address(route).is_loopback):
        return route
    family, status = family_of(route), psutil.net_if_stats()
    outward = [
        entry.address
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and interface in status and status[interface].isup
        if not (ip := ipaddress.ip_address(entry.address)).is_loopback and not ip.is_link_local
    ]
    if len(outward) > 1:
        with contextlib.suppress(OSError):
            named = {info[4][0] for info in socket.getaddrinfo(socket.gethostname(), None, family)}
            outward.sort(key=lambda host: host not in named)
    return outward[0] if outward else route
