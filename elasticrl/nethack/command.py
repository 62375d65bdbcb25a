"""Inspect a folder of recorded NetHack games, or record more."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from elasticrl.arguments import positive_int
from elasticrl.errors import UserError
from elasticrl.hardware.machine import available_cores

INFO_EXAMPLES = """\
  elasticrl dataset info data/hihack
  elasticrl dataset info data/hihack --json --db-filename hihack.db
"""
RECORD_EXAMPLES = """\
  elasticrl dataset record data/random --episodes 10 --seed 1
  elasticrl dataset record data/agent --checkpoint runs/demo/checkpoint.tar
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"examples:\n{INFO_EXAMPLES}{RECORD_EXAMPLES}"
    commands = parser.add_subparsers(dest="dataset_command", required=True, metavar="COMMAND")

    def command(name: str, text: str, examples: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=text,
            description=text,
            epilog=f"examples:\n{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    info = command("info", "show games, frames, scores, labels and problems", INFO_EXAMPLES)
    info.add_argument("path", metavar="PATH", help="a folder of ttyrec files, or one file")
    info.add_argument("--json", action="store_true", help="print one JSON object")
    info.add_argument(
        "--db-filename",
        metavar="FILE",
        help="use and extend the index that training with db_filename=FILE uses (default: none)",
    )

    record = command("record", "record games of an agent or a random policy", RECORD_EXAMPLES)
    record.add_argument("out", metavar="OUT", help="a folder, to which the games are added")
    record.add_argument("--checkpoint", metavar="FILE", help="who plays (default: random actions)")
    record.add_argument(
        "--episodes", type=positive_int, default=1, metavar="N", help="games to play (default: 1)"
    )
    record.add_argument("--task", help="a NetHack task (default: the checkpoint's, or challenge)")
    record.add_argument(
        "--character", help="as in mon-hum-neu-mal (default: the checkpoint's, or @)"
    )
    record.add_argument(
        "--max-steps",
        type=positive_int,
        metavar="N",
        help="quit a game after N steps (default: the checkpoint's limit, or 100000)",
    )
    record.add_argument(
        "--seed", type=int, metavar="S", help="makes the games and actions repeatable"
    )


def run(args: argparse.Namespace) -> int:
    from elasticrl.reporting.sinks.text_log import ScreenHandler, logging_to

    with logging_to(ScreenHandler(), "%(message)s"):
        if args.dataset_command == "info":
            _info(args)
        else:
            _record(args)
    return 0


def _info(args: argparse.Namespace) -> None:
    from elasticrl.nethack.dataset.folder import Problem, no_games
    from elasticrl.nethack.dataset.selection import index_location, resolved
    from elasticrl.nethack.dataset.summary import summarize

    index = index_location(args.db_filename) if args.db_filename else None
    summary = summarize(resolved(args.path), index, threads=available_cores())
    if args.json:
        print(json.dumps(summary, indent=2))
    else:
        _print_summary(summary)
    if not summary["games"]:
        problems = [Problem(Path(each["path"]), each["message"]) for each in summary["problems"]]
        raise no_games(Path(args.path), problems)


def _print_summary(summary: dict[str, Any]) -> None:
    from elasticrl.nethack.dataset.ttyrec import STRATEGIES
    from elasticrl.reporting.text import printable

    def name(entry: dict[str, Any]) -> str:
        return os.path.relpath(entry["path"], summary["root"])

    lines = []
    if games := summary["games"]:
        lines.append(f"{'frames':>9} {'score':>9}  {'character':<15}  labels  game")
        for game in games:
            lines.append(
                f"{game['frames']:>9,} {game['score']:>9,}  {game['character'] or 'unknown':<15}  "
                f"{'yes' if 'strategies' in game else 'no':<6}  {name(game)}"
            )
        scores = ", ".join(f"{key} {value:,.0f}" for key, value in summary["scores"].items())
        lines += ["", f"Games: {len(games):,}", f"Frames: {summary['frames']:,}"]
        lines.append(f"Scores: {scores}")
    if strategies := summary["strategies"]:
        names = {str(index - 1): text for index, text in enumerate(STRATEGIES)}
        total = sum(strategies.values())
        lines += ["", "Strategy labels:"]
        for label, count in strategies.items():
            text = names.get(label, "unknown")
            lines.append(f"{label:>4} {text:<15} {count:>13,} {count / total:>7.2%}")
    lines += ["", f"Problems: {len(summary['problems']) or 'none'}"]
    lines += [f"  {name(problem)}: {problem['message']}" for problem in summary["problems"]]
    for line in lines:
        print(printable(line))


def _record(args: argparse.Namespace) -> None:
    from elasticrl.nethack.config import GameConfig
    from elasticrl.nethack.dataset.recording import record_games

    settings = _agent_settings(args) if args.checkpoint else {"config": GameConfig()}
    if args.task is not None:
        settings["task"] = args.task
    if args.max_steps is not None:
        settings["max_episode_steps"] = args.max_steps
    if args.character is not None:
        GameConfig(character=args.character).check()
        settings["config"].character = args.character
    out = Path(args.out).expanduser()
    for game in record_games(out, episodes=args.episodes, seed=args.seed, **settings):
        print(f"{game.path}: {game.frames:,} frames, score {game.score:,}", flush=True)


def _agent_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The agent, and the environment as it was in training."""
    import torch
    from gymnasium.spaces import Discrete

    from elasticrl.nethack.config import TASK_NAMES
    from elasticrl.saved import load_agent

    torch.set_num_threads(1)
    agent = load_agent(args.checkpoint, ["device=cpu"])
    config, env = agent.config, agent.config.env
    if env.name not in TASK_NAMES:
        raise UserError(
            f"{args.checkpoint} was trained on '{env.name}'. Only a NetHack agent can record games."
        )
    assert isinstance(agent.task.actions, Discrete)
    return {
        "player": agent.player(seed=args.seed),
        "num_actions": int(agent.task.actions.n),
        "task": env.name,
        "config": config,
        "max_episode_steps": env.max_episode_steps,
        # Another task may not take the options of the one trained on.
        "kwargs": dict(env.kwargs) if args.task in (None, env.name) else {},
    }
