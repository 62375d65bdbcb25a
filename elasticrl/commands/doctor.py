"""Checks, from one node, what a peer with these settings would need."""

import contextlib
import select
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from elasticrl import vtrace
from elasticrl.cluster import address as addresses
from elasticrl.cluster.directory import Directory, WrongTokenError, ask_broker, read_directory
from elasticrl.cluster.net.signing import load_token
from elasticrl.cluster.net.transport import LinkError, probe
from elasticrl.config import Config
from elasticrl.errors import RunError, UserError, cause_of, unwritable_savedir
from elasticrl.files import CHECKPOINT, as_path, is_url, remove
from elasticrl.hardware.gpus import choose_device
from elasticrl.kernels.choice import check_against_twin, kernel_for
from elasticrl.reporting.config import group_name
from elasticrl.run.fencing import require_conditional_writes, write_fenced
from elasticrl.run.folder import read_header
from elasticrl.run.format import progress_of
from elasticrl.run.retrying import patiently

TIMEOUT = 4.0
PROBE_BYTES = 8 << 20


class Finding(NamedTuple):
    subject: str
    #: None if it was not checked.
    is_well: bool | None
    #: What was found, and if that is not well, what to change.
    text: str


def examine(config: Config) -> Iterator[Finding]:
    yield from _network(config)
    yield _finding("storage", partial(_storage, config))
    yield (device := _finding("GPU", partial(_gpu, config)))
    yield _finding("kernel", partial(_kernel, config.device if device.is_well else "cpu"))


def _finding(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, check())
    except RunError as error:
        return Finding(subject, False, str(error))


def _network(config: Config) -> Iterator[Finding]:
    if config.connect is None:
        yield Finding("broker", None, "Give connect=HOST:PORT to check one, and the network.")
        return
    try:
        broker = addresses.resolve_address(config.connect)
        route = ask_broker(broker, TIMEOUT, _route)
    except UserError as error:
        if is_token := isinstance(error, WrongTokenError):
            yield Finding("broker", True, "It answers.")
        yield Finding("token" if is_token else "broker", False, str(error))
        yield Finding("way back", None, "It needs the broker.")
        return
    yield Finding("broker", True, f"It answers at {broker}.")
    yield Finding("token", True, "It is the broker's." if load_token() else "Neither side has one.")
    yield _finding("way back", partial(_way_back, config, broker, route))
    yield _finding("peers", partial(_peers, config, broker))


def _route(directory: Directory) -> str:
    return addresses.reachable_host(directory.route, directory.greeting().public)


def _way_back(config: Config, broker: str, route: str) -> str:
    """The broker connects to a port like that of a peer's store, and to one like Gloo's."""
    host = addresses.advertised_host(config.advertise_host, route)
    ephemeral = "-".join(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    ranges = {f"TCP {ephemeral} (Gloo's, from net.ipv4.ip_local_port_range)": range(1)}
    if config.ports:
        ranges[f"TCP {config.ports} (and UDP, to be quick)"] = addresses.parse_ports(config.ports)

    def listen(port: int) -> socket.socket:
        return socket.create_server((host, port), family=addresses.family_of(host))

    with contextlib.ExitStack() as stack:
        try:
            unheard = {
                stack.enter_context(addresses.on_free_port(listen, ports)): name
                for name, ports in ranges.items()
            }
        except OSError as error:
            raise UserError(
                f"Cannot listen at {host}: {cause_of(error)}. Set advertise_host."
            ) from error
        deadline = time.monotonic() + TIMEOUT
        while unheard and time.monotonic() < deadline:
            calls = [listener.getsockname()[:2] for listener in unheard]
            ask_broker(broker, TIMEOUT, partial(Directory.ask_for_call, addresses=calls))
            for listener in select.select(list(unheard), [], [], 0.5)[0]:
                del unheard[listener]
    if unheard:
        raise UserError(
            f"The broker's machine cannot connect to {host}. Open {' and '.join(unheard.values())} "
            "between all peers, or set advertise_host to another interface. If only the broker's "
            "machine is shut out, that does no harm."
        )
    return f"The broker's machine reaches {host}. Peers need {' and '.join(ranges)}."


def _peers(config: Config, broker: str) -> str:
    listed = read_directory(broker, TIMEOUT)["groups"].get(group_name(config), [])
    for peer in (heard := [each for each in listed if each["last_heard"] < 3]):
        try:
            probe(addresses.parse_address(peer["address"]), TIMEOUT)
        except LinkError as error:
            raise UserError(
                f"{peer['name']}: {error}. Open the firewall, or set that peer's advertise_host."
            ) from None
    return f"All {len(heard)} in '{group_name(config)}' can be reached." if heard else "None yet."


def _storage(config: Config) -> str:
    savedir = as_path(config.savedir)
    folder = (
        savedir if is_url(savedir) else next(f for f in (savedir, *savedir.parents) if f.exists())
    )
    file, data = folder / f".probe-{uuid.uuid4().hex}", bytes(PROBE_BYTES)
    try:
        patiently(partial(require_conditional_writes, folder), "write to", folder)
        began = time.monotonic()
        write_fenced(file, data, lambda: False)
        rate = PROBE_BYTES / (time.monotonic() - began) / 1e6
        is_whole = patiently(file.read_bytes, "read", folder) == data
        remove(file)
    except OSError as error:
        raise unwritable_savedir(folder, error) from error
    if not is_whole:
        raise UserError(f"{folder} gave back other bytes than it was given. Set savedir.")
    header = read_header(savedir / CHECKPOINT)
    holds = f"a checkpoint of {progress_of(header).steps:,} steps" if header else "no checkpoint"
    return f"{savedir} takes {rate:,.0f} MB/s, and holds {holds}."


def _gpu(config: Config) -> str:
    device = choose_device(config.device)
    if device.type == "cpu":
        return "None is used."
    return f"{torch.cuda.get_device_name(device)}, with CUDA {torch.version.cuda}."


def _kernel(name: str) -> str:
    device = choose_device(name)
    if (kernel := kernel_for(device)) is None:
        cure = "with a C++ compiler present" if device.type == "cpu" else "with its `cuda` extra"
        raise UserError(
            f"V-trace would use plain torch, which is slower. Install elasticrl {cure}."
        )
    try:
        check_against_twin(kernel, device)
    except AssertionError as error:
        raise RunError(f"{error} Please report this.") from error
    return f"{vtrace.implementation(device)}, which agrees with plain torch."
