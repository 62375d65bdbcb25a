"""Every update that any peer has logged, as a tree of lineages, and whether it adds up."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elasticrl.cluster.progress import Progress
from elasticrl.stats import RUNNING, TOTALS

from . import require

Row = dict[str, Any]
#: Totals that travel with each contribution, and that its peer also keeps for itself.
CARRIED = ("env_train_steps", "env_act_steps", "episodes_done")


@dataclass(slots=True)
class Entry:
    """What all peers that applied one update must have logged alike."""

    version: int
    run_id: str
    checksum: str
    contributors: list[str]
    contribution_ids: list[str]
    samples: int
    steps: int
    statistics: dict[str, float | None]

    @classmethod
    def of(cls, row: Row) -> "Entry":
        plain = ("run_id", "checksum", "contributors", "contribution_ids", "samples", "steps")
        statistics = {name: row[f"global/{name}"] for name in (*TOTALS, *RUNNING)}
        return cls(row["model_version"], *(row[key] for key in plain), statistics)


class Ledger:
    def __init__(self, steps_per_contribution: int | None) -> None:
        """With None, contributions differ in size, and are not traced to their peers' counts."""
        self.entries: dict[str, Entry] = {}
        #: Lineages that two peers or more have logged.
        self.compared: set[str] = set()
        #: Updates whose totals were checked against their contributors' own.
        self.traced = 0
        self._steps = steps_per_contribution
        self._at_version: defaultdict[int, list[str]] = defaultdict(list)
        self._parents: dict[str, str | None] = {}
        self._used: set[str] = set()
        self._own_totals: dict[tuple[str, int], tuple[int, ...]] = {}
        self._unchecked: list[str] = []
        self._claims: set[tuple[str, int, str]] = set()

    def add(self, peer: str, row: Row) -> None:
        if self._steps:
            contributions = row["local/env_train_steps"] // self._steps
            self._own_totals[peer, contributions] = tuple(row[f"local/{n}"] for n in CARRIED)
        if "lineage" in row:
            self._add_update(peer, row["lineage"], Entry.of(row))
        elif row["model_version"]:
            self._claims.add((peer, row["model_version"], row["checksum"]))

    def _add_update(self, peer: str, lineage: str, entry: Entry) -> None:
        if (known := self.entries.setdefault(lineage, entry)) is not entry:
            require(known == entry, f"{peer} disagrees on lineage {lineage}:\n{entry}\n{known}")
            self.compared.add(lineage)
            return
        for contribution in entry.contribution_ids:
            require(contribution not in self._used, f"contribution {contribution} was used twice")
            self._used.add(contribution)
        self._at_version[entry.version].append(lineage)
        self._unchecked.append(lineage)

    def balance(self) -> None:
        """Check what was added since the last call. All that it follows from must be added too."""
        for lineage in self._unchecked:
            entry = self.entries[lineage]
            parent = self._parents[lineage] = self._parent_of(lineage, entry)
            before = self.entries[parent].statistics if parent else dict.fromkeys(TOTALS, 0)
            grown = {name: entry.statistics[name] - before[name] for name in TOTALS}
            for name, due in self._due(entry):
                require(
                    grown[name] == due,
                    f"version {entry.version} ({lineage}) added {grown[name]} to {name}, not {due}",
                )
        for peer, version, checksum in self._claims:
            require(
                any(self.entries[each].checksum == checksum for each in self._at_version[version]),
                f"{peer} held weights at version {version} that no update led to",
            )
        self._unchecked.clear()
        self._claims.clear()

    def history(self, lineage: str) -> list[Entry]:
        """The updates that led to a state, newest first."""
        chain: list[Entry] = []
        link: str | None = lineage
        while link:
            chain.append(self.entries[link])
            link = self._parents[link]
        return chain

    def require_evidence(self) -> None:
        require(self.compared, "no version was compared between two peers")
        require(self.traced or not self._steps, "no update was traced to its contributors")

    def _parent_of(self, lineage: str, entry: Entry) -> str | None:
        """A lineage is a hash of its parent and its contributions; the first parent is the run."""
        candidates = self._at_version[entry.version - 1] if entry.version > 1 else [entry.run_id]
        ids = tuple(entry.contribution_ids)
        found = [
            each for each in candidates if Progress(lineage=each).after(0, ids).lineage == lineage
        ]
        require(found, f"version {entry.version} ({lineage}) follows from no logged update")
        return found[0] if entry.version > 1 else None

    def _due(self, entry: Entry) -> Iterator[tuple[str, int]]:
        yield "optimizer_steps", 1
        yield "env_train_steps", entry.steps
        if not self._steps:
            return
        yield "env_train_steps", self._steps * len(entry.contribution_ids)
        shares = list(map(self._share, entry.contributors, entry.contribution_ids))
        if all(shares):
            self.traced += 1
            yield from zip(CARRIED, map(sum, zip(*shares, strict=True)), strict=True)

    def _share(self, peer: str, contribution: str) -> list[int]:
        """What it added to its peer's own totals; empty if no row came between it and the next."""
        serial = int(contribution.rpartition("-")[2])
        before = self._own_totals.get((peer, serial)) if serial else (0,) * len(CARRIED)
        after = self._own_totals.get((peer, serial + 1))
        return [b - a for a, b in zip(before, after, strict=True)] if before and after else []


class Tail:
    """The whole lines that a `metrics.jsonl` has gained. A killed peer may leave half of one."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def read(self) -> list[Row]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                lines = file.read().split(b"\n")[:-1]
        except FileNotFoundError:
            return []
        self._offset += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]
