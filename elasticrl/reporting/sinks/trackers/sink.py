"""Decides which numbers go to which run of a tracker."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from elasticrl.errors import RunError
from elasticrl.files import CHECKPOINT, is_url
from elasticrl.privacy import FROM_ENVIRONMENT, without_secrets
from elasticrl.reporting.config import ReportingConfig
from elasticrl.reporting.sink import EVALUATED, STEPS, Row, Sink
from elasticrl.reporting.sinks.run_directory import RunDirectory
from elasticrl.reporting.sinks.trackers.relay import Relay
from elasticrl.reporting.sinks.trackers.worker import SECONDS_AS_ORPHAN
from elasticrl.run.folder import read_header
from elasticrl.run.format import contents, progress_of, read_file, serialised
from elasticrl.run.leases import Lease

log = logging.getLogger(__name__)

#: Of a group's or a run's name, on wandb's server.
MOST_NAME_LENGTH = 128
PREFIXES = {
    "group": ("global/", "time/", "num_peers", "model_version"),
    "peer": ("local/", "time/", STEPS, "model_version"),
}


class Destination(NamedTuple):
    tracker: str
    scope: str
    run_id: str


class Trackers(Sink):
    """Only the leader writes the group's run. The next leader opens the same run again."""

    def __init__(
        self, config: ReportingConfig, flags: dict[str, Any], directory: RunDirectory
    ) -> None:
        self._config = config
        self._flags = flags
        self._directory = directory
        self._open: dict[Destination, Relay] = {}
        self._ending: list[Relay] = []
        self._is_finished = False

    def write(self, row: Row) -> None:
        if not row["run_id"]:  # before the first update, there is no run to speak of
            return
        self._is_finished = row[STEPS] >= self._flags["total_steps"]
        wanted = list(self._destinations(row))
        for destination in self._open.keys() - wanted:
            self._end(destination)
        for destination in wanted:
            values = _numbers(row, PREFIXES[destination.scope])
            self._relay(destination).send("log", values=values, time=row["time"])

    def evaluated(self, row: Row) -> None:
        """Whoever records an evaluation speaks for the group."""
        values = {STEPS: row[STEPS], EVALUATED: row[EVALUATED]}
        for destination in self._destinations(row | {"is_leader": True}):
            if destination.scope == "group":
                self._relay(destination).send("log_late", values=values, time=row["time"])

    def close(self) -> None:
        deadline = time.monotonic() + self._config.tracker_timeout
        for destination, relay in list(self._open.items()):
            is_main_run = (destination.tracker, destination.scope) == ("wandb", "group")
            if is_main_run and self._config.wandb_artifact and self._is_finished:
                self._upload_checkpoint(relay)
            self._end(destination)
        for relay in self._ending:
            relay.wait_until(deadline)

    def _upload_checkpoint(self, relay: Relay) -> None:
        """A leader that leaves first leaves the last save to a peer that stays."""
        path = self._directory.savedir / CHECKPOINT
        deadline = time.monotonic() + self._config.tracker_timeout / 2
        while _steps_in(path) < self._flags["total_steps"]:
            if time.monotonic() >= deadline:
                log.warning("%s is not the finished run's, so it was not uploaded to wandb.", path)
                return
            time.sleep(0.2)
        local = self._directory.localdir / "finished.tar"
        if FROM_ENVIRONMENT in self._flags or without_secrets(self._flags) != self._flags:
            _copy_without_secrets(path, local)
            path = local
        elif is_url(path):
            local.write_bytes(path.read_bytes())
            path = local
        relay.send("upload", path=str(path))

    def _destinations(self, row: Row) -> Iterator[Destination]:
        config = self._config
        for tracker, is_on, per_peer in (
            ("wandb", config.wandb, config.wandb_per_peer),
            ("tensorboard", config.tensorboard, config.tensorboard_per_peer),
        ):
            if is_on and row["is_leader"]:
                yield Destination(tracker, "group", row["run_id"])
            if is_on and per_peer:
                yield Destination(tracker, "peer", row["run_id"])

    def _relay(self, destination: Destination) -> Relay:
        if destination not in self._open:
            self._open[destination] = self._start(destination)
        return self._open[destination]

    def _start(self, destination: Destination) -> Relay:
        localdir = self._directory.localdir
        options: dict[str, Any]
        if destination.tracker == "wandb":
            options = self._wandb_options(destination)
        else:
            parent = self._directory.on_disk if destination.scope == "group" else localdir
            options = {"folder": str(parent / "tensorboard")}
        is_shared = (destination.tracker, destination.scope) == ("wandb", "group")
        turn = self._sole_writer if is_shared else contextlib.nullcontext
        return Relay(destination.tracker, options, localdir / f"{destination.tracker}.log", turn)

    @contextlib.contextmanager
    def _sole_writer(self) -> Iterator[None]:
        """On the relay's thread: wait until the last leader's client has finished, or is dead."""
        with contextlib.ExitStack() as stack:
            try:
                folder = self._directory.savedir / ".live" / "wandb"
                lease = stack.enter_context(contextlib.closing(Lease(folder, {})))
                _wait_for_turn(lease, self._config.tracker_timeout + 2 * SECONDS_AS_ORPHAN)
                lease.amend(writing=True)
            except (OSError, RunError) as error:
                log.warning("Cannot tell whether another peer still writes to wandb: %s", error)
            yield

    def _wandb_options(self, destination: Destination) -> dict[str, Any]:
        config = self._config
        name = config.group if destination.scope == "group" else config.local_name
        # Every peer derives the same id. A checkpoint taken to another group starts another run.
        identity = (destination.run_id, config.group, destination.scope, name)
        return {
            "id": xxhash.xxh3_64_hexdigest(ascii(identity).encode()),
            "entity": config.entity,
            "project": config.project,
            "group": _short(config.group),
            "name": _short(name),
            "job_type": destination.scope,
            "config": without_secrets(self._flags),
            "dir": str(self._directory.localdir),
        }

    def _end(self, destination: Destination) -> None:
        relay = self._open.pop(destination)
        relay.end()
        self._ending = [relay, *(each for each in self._ending if each.is_running())]


def _wait_for_turn(lease: Lease, patience: float) -> None:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        others = lease.others().items()
        ahead = {
            f: each for f, each in others if each.get("writing") or each["since"] < lease.since
        }
        alive = lease.living(ahead)
        if any(each.get("writing") for file, each in ahead.items() if file not in alive):
            time.sleep(SECONDS_AS_ORPHAN)  # for which a killed peer's client goes on
        if not alive:
            return
        time.sleep(0.2)
    log.warning("The last leader has not let go of the wandb run in %g s. Taking over.", patience)


def _numbers(row: Row, prefixes: tuple[str, ...]) -> dict[str, float]:
    chosen = ((key, value) for key, value in row.items() if key.startswith(prefixes))
    return {key: value for key, value in chosen if value is not None and math.isfinite(value)}


def _short(name: str) -> str:
    if len(data := name.encode(errors="replace")) <= MOST_NAME_LENGTH:
        return name
    beginning = data[: MOST_NAME_LENGTH - 17].decode(errors="ignore")
    return f"{beginning}-{xxhash.xxh3_64_hexdigest(data)}"


def _copy_without_secrets(checkpoint: Path, target: Path) -> None:
    saved = read_file(checkpoint)
    public = contents(saved["learner_state"], without_secrets(saved["flags"]), sealed=False)
    with target.open("wb") as file:
        file.writelines(serialised(public).pieces())


def _steps_in(checkpoint: Path) -> int:
    try:
        return progress_of(header).steps if (header := read_header(checkpoint)) else 0
    except (RunError, OSError):
        return 0
