"""Turns the records of runs into Markdown."""

import json
import math
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from statistics import median

from .workloads import OURS, RIVALS, WORKLOADS


def hardware() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", cpu)
    vectors = ", AVX-512" if "avx512f" in cpu else ", AVX2" if "avx2" in cpu else ""
    return (
        f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}"
        f"{vectors}; Python {platform.python_version()}, torch {metadata.version('torch')}"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def save(path: Path, runs: list[dict], **context: object) -> None:
    """JSON has no infinity, so the time of a run that did not solve its task is null."""
    finite = [run | {"value": None} if run.get("value") == math.inf else run for run in runs]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"hardware": hardware(), **context, "runs": finite}, indent=1))


def comparison(runs: Sequence[dict]) -> str:
    """A row for each trainer and allocator, then each of our leads against its target."""
    runs = [run for run in runs if not run.get("outdone")]
    rows, leads = [], []
    for name in dict.fromkeys(run["workload"] for run in runs):
        workload, own = WORKLOADS[name], [run for run in runs if run["workload"] == name]
        is_time = workload.is_timed
        groups = defaultdict(list)
        for run in own:
            groups[run["trainer"], run["allocator"]].append(run)
        medians = {key: median(_values(group)) for key, group in groups.items() if _values(group)}
        rivals = [key for key in medians if key[0] in RIVALS]
        best = (min if is_time else max)(rivals, key=medians.__getitem__, default=None)

        for key, group in groups.items():
            lead = math.nan
            if best and key in medians and math.isfinite(medians[best]):
                lead = medians[best] / medians[key] if is_time else medians[key] / medians[best]
            ratio = "" if math.isnan(lead) else f"{lead:.2f}"
            rows.append([name, *key, *_summary(group, is_time), ratio])
            if ratio and key == (OURS, "tuned"):
                target = workload.target
                leads.append(
                    f"- {name} ({workload.title}): {key[0]} is {ratio} times as fast as {best[0]}"
                    f" ({best[1]} allocator). Target {target:g}: {verdict(lead >= target)}."
                )
        if len(sizes := {run["parameters"] for run in own if run.get("parameters")}) > 1:
            leads.append(f"- **{name} is not the same work**: {sorted(sizes)} parameters.")

    header = ["Workload", "Trainer", "Allocator", "Median", "Range", "Runs", "Speed / best rival's"]
    return table(header, rows) + "\n\n" + "\n".join(leads)


def _values(group: Sequence[dict]) -> list[float]:
    return [run["value"] for run in group if "error" not in run]


def _summary(group: Sequence[dict], is_time: bool) -> list[str]:
    def shown(value: float, unit: str = "") -> str:
        return "unsolved" if math.isinf(value) else f"{value:,.{int(is_time)}f}{unit}"

    values = _values(group)
    failed = len(group) - len(values)
    count = f"{len(values)}" + (f" ({failed} failed)" if failed else "")
    if not values:
        return ["", "", count]
    middle = shown(median(values), " s" if is_time else " steps/s")
    return [middle, f"{shown(min(values))} to {shown(max(values))}", count]
