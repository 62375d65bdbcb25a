"""Learning curves, throughput and group size, as a figure."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from elasticrl.errors import UserError, import_extra, suggestion
from elasticrl.reporting.history import RATE, History, Moment, read_history
from elasticrl.reporting.sink import HEADLINES, STEPS
from elasticrl.reporting.text import compact, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: A longer curve is drawn faintly, under the means of this many stretches.
MOST_POINTS = 150
STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.parse_math": False,  # a name may hold a dollar sign
}
TITLES = {RATE: "steps per second", "num_peers": "peers"}


class PlottedCurve(NamedTuple):
    label: str
    color: str
    history: History


class Axis(NamedTuple):
    title: str
    #: Seconds per unit, or None for steps.
    unit: float | None

    def place(self, moment: Moment, history: History) -> float:
        return moment.steps if self.unit is None else (moment.time - history.start_time) / self.unit


def plot_runs(
    runs: Sequence[str | Path],
    output: str | Path | None = None,
    *,
    metrics: Sequence[str] = (),
    labels: Sequence[str] = (),
    baselines: Mapping[str, float] | None = None,
    x: Literal["steps", "time"] = "steps",
    title: str | None = None,
    throughput: bool = True,
) -> "Figure":
    """Draw a panel for each metric, and save the figure in the format of `output`'s suffix.

    Runs with one label, such as seeds, share a colour. `baselines` are horizontal lines on the
    first panel, by label. With `throughput`, the rate and the number of peers are drawn too.
    """
    matplotlib = import_extra("matplotlib", "plot")
    if labels and len(labels) != len(runs):
        raise UserError(f"Give one label for each run: there are {len(labels)} for {len(runs)}.")
    names = [printable(label) for label in labels or _labels(runs)]
    wanted = [key for metric in metrics or HEADLINES for key in _spellings(metric)]
    curves = [
        PlottedCurve(name, f"C{list(dict.fromkeys(names)).index(name)}", read_history(run, wanted))
        for name, run in zip(names, runs, strict=True)
    ]
    keys = _choose_keys(metrics, frozenset().union(*(curve.history.keys for curve in curves)))
    with matplotlib.rc_context(STYLE):
        figure = _draw(curves, keys, _axis(x, curves), baselines or {}, throughput)
        if title:
            figure.suptitle(printable(title))
        if output is not None:
            save_figure(figure, Path(output).expanduser())
    return figure


def _labels(runs: Sequence[str | Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [Path(run).resolve().parts for run in runs]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path[-depth:])) for path in paths]


def _spellings(metric: str) -> tuple[str, ...]:
    return f"global/{metric}", metric, f"global/env/{metric}"


def _choose_keys(metrics: Sequence[str], present: frozenset[str]) -> list[str]:
    if not metrics:
        defaults = [f"global/{metric}" for metric in HEADLINES]
        return [next((key for key in defaults if key in present), defaults[0])]
    keys = []
    for metric in metrics:
        if not (found := [key for key in _spellings(metric) if key in present]):
            names = (key.removeprefix("global/") for key in present)
            raise UserError(f"No run has a value of '{metric}'.{suggestion(metric, names)}")
        keys.append(found[0])
    return keys


def _axis(x: str, curves: Sequence[PlottedCurve]) -> Axis:
    if x == "steps":
        return Axis("environment steps", None)
    longest = max(curve.history.rows[-1]["time"] - curve.history.start_time for curve in curves)
    units = (Axis("hours", 3600), Axis("minutes", 60))
    return next((axis for axis in units if longest >= 3 * (axis.unit or 0)), Axis("seconds", 1))


def _draw(
    curves: Sequence[PlottedCurve],
    keys: Sequence[str],
    axis: Axis,
    baselines: Mapping[str, float],
    throughput: bool,
) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    heights = dict.fromkeys(keys, 3.0)
    if throughput:
        heights |= {RATE: heights.get(RATE, 1.6), "num_peers": 0.9}
    figure = Figure(figsize=(8, 1 + sum(heights.values())), dpi=130, layout="constrained")
    grid = figure.subplots(
        len(heights), sharex=True, squeeze=False, height_ratios=[*heights.values()]
    )
    panels: dict[str, Axes] = dict(zip(heights, grid[:, 0], strict=True))
    legend = [
        Line2D([], [], color=color, label=label)
        for label, color in dict.fromkeys(curve[:2] for curve in curves)
    ]
    for key, panel in panels.items():
        for curve in curves:
            _draw_curve(panel, curve, key, axis)
        panel.set_ylabel(
            TITLES.get(key) or printable(key.removeprefix("global/")).replace("_", " ")
        )
        if key in TITLES:
            panel.set_ylim(0, 1.15 * panel.get_ylim()[1])
            panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))
            panel.yaxis.set_major_formatter("{x:,.0f}")
    for index, (label, value) in enumerate(baselines.items()):
        dashes = ("--", ":", "-.")[index % 3]
        line = panels[keys[0]].axhline(value, color="0.3", linestyle=dashes, linewidth=1.2)
        line.set_label(printable(label))
        legend.append(line)
    if throughput:
        legend += _mark_changes(panels[RATE], curves, axis)
    bottom = grid[-1, 0]
    bottom.set_xlabel(axis.title)
    bottom.set_xlim(left=0)
    bottom.xaxis.set_major_formatter(lambda value, _: compact(value))
    figure.align_ylabels()
    texts = [str(line.get_label()) for line in legend]
    columns = max(1, min(len(legend), 100 // (max(map(len, texts)) + 8)))
    figure.legend(legend, texts, loc="outside lower center", ncols=columns)
    return figure


def _draw_curve(panel: "Axes", curve: PlottedCurve, key: str, axis: Axis) -> None:
    # A peer that has left counts no members.
    rows = [row for row in curve.history.rows if key in row and (row[key] or key != "num_peers")]
    xs = np.array([axis.place(Moment(row["time"], row[STEPS]), curve.history) for row in rows])
    ys = np.array([row[key] for row in rows], dtype=float)
    if key == "num_peers":
        panel.step(xs, ys, where="pre", color=curve.color, marker="." if len(xs) == 1 else "")
        return
    if len(xs) > MOST_POINTS:
        panel.plot(xs, ys, color=curve.color, alpha=0.2, linewidth=0.7)
        count = min(MOST_POINTS, len(xs) // 3)
        xs, ys = (np.array([part.mean() for part in np.array_split(a, count)]) for a in (xs, ys))
    panel.plot(xs, ys, color=curve.color, marker="." if len(xs) < 20 else "")


def _mark_changes(panel: "Axes", curves: Sequence[PlottedCurve], axis: Axis) -> list:
    """Along the foot and the head of the panel. Returns the legend's entries."""
    from matplotlib.lines import Line2D

    entries = {}
    for curve in curves:
        for label, marker, height, moments in (
            ("peer joined", "^", 0.06, curve.history.joins),
            ("peer left", "v", 0.94, curve.history.departures),
        ):
            if xs := [axis.place(moment, curve.history) for moment in moments]:
                style: dict[str, Any] = {"marker": marker, "linestyle": "", "label": label}
                across = panel.get_xaxis_transform()
                panel.plot(xs, [height] * len(xs), color=curve.color, transform=across, **style)
                entries[label] = Line2D([], [], color="0.3", **style)
    return list(entries.values())


def save_figure(figure: "Figure", output: Path) -> None:
    if output.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UserError(f"Cannot tell an image format from {output}. Use .png, .svg or .pdf.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another.") from error
