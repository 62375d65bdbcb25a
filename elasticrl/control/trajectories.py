"""Draws where an agent went, for environments that report `info["position"]`."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from elasticrl.control.episodes import Episode
from elasticrl.errors import UserError, import_extra
from elasticrl.reporting.plots import STYLE, save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")


def require_plottable(episodes: list[Episode], output: Path) -> None:
    import_extra("matplotlib", "plot")
    if output.suffix.lower() not in FORMATS:
        raise UserError(f"Cannot tell an image format from {output}. Use {', '.join(FORMATS)}.")
    if not all(episode.positions for episode in episodes):
        raise UserError(
            "The environment reports no position to plot. Give its steps an info['position'] "
            "of one, two or three numbers."
        )


def plot_trajectories(groups: Mapping[str, list[Episode]], output: Path) -> "Figure":
    """A colour for each group, a dot where an episode ends, and a star at its goal.

    Three coordinates are drawn in perspective, and one against time.
    """
    episodes = [episode for group in groups.values() for episode in group]
    require_plottable(episodes, output)
    from matplotlib.figure import Figure

    matplotlib = import_extra("matplotlib", "plot")
    dimensions = min(3, len(episodes[0].positions[0]))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5, 5), dpi=110, layout="constrained")
        axes: Any = figure.add_subplot(projection="3d" if dimensions == 3 else None)
        for number, (name, group) in enumerate(groups.items()):
            label = f"{name}: return {fmean(each.total_reward for each in group):.4g}"
            for episode in group:
                path = np.stack(episode.positions)[:, :dimensions].T
                style = {"color": f"C{number}", "alpha": 0.7, "marker": "o", "markevery": [-1]}
                axes.plot(*path, **style, label=label if episode is group[0] else None)
        goals = {tuple(each.goal[:dimensions]) for each in episodes if each.goal is not None}
        if dimensions == 1:
            axes.set(xlabel="step", ylabel="position")
            for (goal,) in goals:
                axes.axhline(goal, color="black", linestyle=":")
        else:
            axes.set(**{f"{name}label": name for name in "xyz"[:dimensions]})
            axes.set_aspect("equal", adjustable="datalim")
            if goals:
                axes.plot(*zip(*goals, strict=True), "k*", markersize=14, label="goal")
        axes.legend()
        save_figure(figure, output)
    return figure
