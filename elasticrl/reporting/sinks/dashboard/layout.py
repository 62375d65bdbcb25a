"""Draws a scene as lines of an exact width. rich's own tables cost several times as much."""

import time
from collections.abc import Sequence
from itertools import zip_longest

from rich.text import Text

from elasticrl.reporting.sink import STEPS, PeerStatus
from elasticrl.reporting.sinks.dashboard.scene import Event, Scene
from elasticrl.reporting.text import compact, duration, printable
from elasticrl.stats import ACTIONS, STANDARD

WIDEST = 132
GAP = 2
BLOCKS = " ▁▂▃▄▅▆▇█"
LABELS = {
    "mean_episode_return": "return",
    "mean_episode_step": "episode length",
    "episodes_done": "episodes",
    "mean_entropy_value": "entropy",
    "mean_policy_lag": "policy lag",
    "unclipped_grad_norm": "gradient norm",
    "dropped_stale_gradients": "dropped, stale",
    "dropped_non_finite_gradients": "dropped, not finite",
}
#: Shown first, but only once they have happened.
MISHAPS = ("dropped_non_finite_gradients", "dropped_stale_gradients")
LOSSES = tuple(
    n for n in STANDARD if n.endswith("_loss") and n not in ("entropy_loss", "total_loss")
)

Lines = list[Text]


def draw(scene: Scene, width: int, height: int, with_events: bool = True) -> Lines:
    """At most `height` lines. Everything has its place from 80 by 23."""
    width, spare = min(width, WIDEST), max(0, height - 23)
    side = width * 3 // 10
    half = max((width - side - 2 * GAP) // 2, 1)
    wide, side = 2 * half + GAP, width - 2 * half - 2 * GAP
    left, middle = _statistics(scene, half, 8 + spare // 3)
    peers = _peers(scene, wide, 3 + spare // 4)
    lines = [
        *_progress(scene, width),
        *_sparkline(scene, width, 3 + min(2, spare // 4)),
        *_side_by_side((left, half), (middle, half), (_phases(scene, side), side)),
        *_side_by_side((peers, wide), (_machine(scene, side), side)),
    ]
    if with_events and (room := min(height - len(lines) - 1, 10)) > 0:
        lines += [_heading("Events", width), *map(event_line, list(scene.events)[-room:])]
    return [_fitted(line, width) for line in lines[:height]]


def event_line(event: Event) -> Text:
    clock = time.strftime("%H:%M:%S ", time.localtime(event.time))
    message = printable(event.message.partition("\n")[0])
    return Text.assemble((clock, "dim"), (message, "yellow" if event.is_alarming else ""))


def _progress(scene: Scene, width: int) -> Lines:
    flags, values, rate = scene.flags, scene.values, scene.rate()
    steps, total = values[STEPS], flags["total_steps"]
    title = Text.assemble(
        (printable(f"{flags['project']}/{flags['group']}"), "bold"),
        printable(f"  {flags['env']['name']}"),
    )
    age = duration(values["time"] - values["joined_time"])
    left = f"{duration((total - steps) / rate)} left" if rate else "waiting"
    counts = f"{compact(steps)} of {compact(total)} steps ({steps / total:.1%})"
    figures = f"{counts}  {rate:,.0f} steps/s  {'finished' if steps >= total else left}"
    bar = _bar(steps / total, width - max(len(figures), 56) - GAP, "green")
    return [
        _pair(title, f"version {values['model_version']:,}  up {age}", width, style="dim"),
        _pair(bar, figures, width),
    ]


def _sparkline(scene: Scene, width: int, rows: int) -> Lines:
    name = scene.headline()
    title = _label(name).capitalize()
    if not (means := scene.trends[name].means(width - 10)):
        return [_heading(title, width), Text("none yet", "dim"), *[Text()] * (rows - 1)]
    low, high = min(means), max(means)
    shares = ((mean - low) / (high - low) if high > low else 0.5 for mean in means)
    eighths = [1 + round(share * (8 * rows - 1)) for share in shares]
    lines = [_heading(f"{title} {compact(scene.values[f'global/{name}'])}", width)]
    for row in reversed(range(rows)):
        scale = {rows - 1: compact(high), 0: compact(low)}.get(row, "")
        blocks = "".join(BLOCKS[min(8, max(0, each - 8 * row))] for each in eighths)
        lines.append(Text.assemble((f"{scale:>9} ", "dim"), (blocks, "cyan")))
    return lines


def _statistics(scene: Scene, width: int, rows: int) -> tuple[Lines, Lines]:
    """Two columns under their headings. Room that the second leaves goes to the first."""
    known = {key[7:]: value for key, value in scene.values.items() if key[:7] == "global/"}
    others = [name for name in known if name not in STANDARD and not name.startswith(ACTIONS)]
    learning = [
        *filter(known.get, MISHAPS),
        *LOSSES,
        "mean_policy_lag",
        *(name for name in others if not name.startswith("env/")),
        "mean_entropy_value",
        "unclipped_grad_norm",
    ]
    playing = [
        *filter(known.get, ("interrupted_episodes", "episodes_done")),
        "mean_episode_step",
        *(name for name in others if name.startswith("env/")),
    ]
    first, second = (
        [_pair(Text(_label(n)), compact(known[n]), width) for n in names if n in known]
        for names in (learning, playing)
    )
    spilled: Lines = []
    if len(first) > rows and (room := rows - len(second) - 1) > 0:
        spilled = [_heading("Learning", width), *_at_most(first[rows:], room)]
        first = first[:rows]
    return (
        [_heading("Learning", width), *_at_most(first, rows)],
        [_heading("Environment", width), *_at_most(second, rows), *spilled],
    )


def _phases(scene: Scene, width: int) -> Lines:
    lines = [_heading("Time", width)]
    for key, share in scene.values.items():
        if key.startswith("time/"):
            label = Text(f"{key[5:]:<13}") + _bar(share, width - 18, "magenta")
            lines.append(_pair(label, f"{share:.0%}", width))
    return lines


def _peers(scene: Scene, width: int, rows: int) -> Lines:
    own_name = scene.flags["local_name"]

    def line(member: PeerStatus) -> Text:
        roles = ["leader"] * member.is_leader + ["this peer"] * (member.name == own_name)
        rate = "" if member.rate is None else f"{member.rate:,.0f} steps/s"
        return _pair(Text(printable(member.name)), f"{', '.join(roles)} {rate:>15}", width)

    members = sorted(scene.members, key=lambda each: (not each.is_leader, each.name != own_name))
    lines = [line(member) for member in members[: rows + 1]]
    lines = _at_most(lines, rows, len(members)) or [Text("looking for the group", "yellow")]
    return [_heading(f"Peers ({len(members)})", width), *lines]


def _machine(scene: Scene, width: int) -> Lines:
    figures = {"CPU": "", "memory": ""}
    if usage := scene.usage:
        figures["CPU"] = f"{usage.busy_cores:.1f} of {usage.cores} cores"
        figures["memory"] = f"{usage.memory_bytes / 2**30:.2f} GiB"
        if gpu := usage.gpu:
            busy = "" if gpu.busy is None else f"{gpu.busy:.0%} "
            figures["GPU"] = f"{busy}{gpu.used_bytes / 2**30:.0f}/{gpu.total_bytes / 2**30:.0f} GiB"
    lines = (_pair(Text(name), figure, width) for name, figure in figures.items())
    return [_heading("Machine", width), *lines]


def _label(name: str) -> str:
    return LABELS.get(name) or printable(name.removeprefix("env/").replace("_", " "))


def _heading(title: str, width: int) -> Text:
    return Text.assemble((title, "bold blue"), (" " + "─" * (width - len(title) - 1), "dim"))


def _bar(share: float, width: int, style: str) -> Text:
    full = round(min(1.0, max(0.0, share)) * max(0, width))
    return Text.assemble(("━" * full, style), ("─" * (width - full), "dim"))


def _pair(label: Text, figure: str, width: int, style: str = "") -> Text:
    """The label gives way to the figure."""
    return Text.assemble(_fitted(label, width - len(figure) - 1), " ", (figure, style))


def _fitted(line: Text, width: int) -> Text:
    line = line.copy()
    line.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return line


def _at_most(lines: Lines, rows: int, total: int | None = None) -> Lines:
    if len(lines) <= rows:
        return lines
    return [*lines[: rows - 1], Text(f"and {(total or len(lines)) - rows + 1} more", "dim")]


def _side_by_side(*columns: tuple[Sequence[Text], int]) -> Lines:
    rows = zip_longest(*(lines for lines, _ in columns), fillvalue=Text())
    widths = [width for _, width in columns]
    return [Text(" " * GAP).join(map(_fitted, row, widths)) for row in rows]
