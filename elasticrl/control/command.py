"""Adapt a DrQ-v2 checkpoint to a new task by MQL, and report the return before and after."""

import argparse
import dataclasses
import json
import secrets
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from elasticrl.control.config import AdaptationConfig
from elasticrl.errors import UserError
from elasticrl.files import absolute, replacing

if TYPE_CHECKING:
    from elasticrl.control.episodes import Episode
    from elasticrl.saved import Agent

EXAMPLES = """The checkpoint's task list is dropped: `env` names the one new task.

examples:
  elasticrl train --config-name mql_goals
  elasticrl adapt latest env.kwargs.angle=225 --plot paths.png --output adapted.tar
  elasticrl adapt latest env.kwargs.angle=90 --plot paths.png --before-only
"""
HELP = {
    "episodes": "of the new task, played with noise, to learn from",
    "noise": "its deviation, for actions that span -1 to 1",
    "eval_episodes": "played without noise, before and after",
    "new_updates": "on the new episodes alone",
    "old_updates": "after those, which add weighted samples from the training replay",
    "weight_clip": "the most that an old sample weighs",
    "proximal_cost": "times 1 - ESS, on the squared distance from the trained weights",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    add = parser.add_argument
    add("checkpoint", type=absolute, metavar="CHECKPOINT", help="a checkpoint, or a run's folder")
    add("overrides", nargs="*", metavar="key=value", help="the new task, and settings to change")
    for name, default in dataclasses.asdict(AdaptationConfig()).items():
        option, text = f"--{name.replace('_', '-')}", f"{HELP[name]} (default: {default})"
        add(option, type=type(default), default=default, metavar="N", help=text)
    add(
        "--replay", type=absolute, metavar="FOLDER", help="(default: replay, beside the checkpoint)"
    )
    add("--seed", type=int, metavar="S", help="for environments, actions and samples")
    add("--output", "-o", type=absolute, metavar="FILE", help="save the adapted checkpoint")
    add("--plot", type=absolute, metavar="FILE", help="draw the paths, from info['position']")
    add("--before-only", action="store_true", help="play and plot, with any checkpoint")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    settings = AdaptationConfig(**{name: getattr(args, name) for name in HELP})
    settings.check()
    if args.output and (args.before_only or args.output.exists()):
        fault = "nothing is adapted with --before-only" if args.before_only else "it exists"
        raise UserError(f"Will not write {args.output}: {fault}. Change --output.")

    import torch

    from elasticrl.control.trajectories import plot_trajectories
    from elasticrl.reporting.sinks.text_log import ScreenHandler, logging_to
    from elasticrl.run.folder import read_checkpoint
    from elasticrl.run.format import progress_of
    from elasticrl.saved import agent_of

    torch.set_num_threads(1)
    with logging_to(ScreenHandler(), "%(message)s"):
        checkpoint = read_checkpoint(args.checkpoint)
        agent = agent_of(
            checkpoint, args.checkpoint, ["device=auto", "tasks=null", *args.overrides]
        )
        played, ess = _play_and_adapt(agent, settings, args)
    report: dict[str, Any] = {
        name: fmean(episode.total_reward for episode in episodes)
        for name, episodes in played.items()
    }
    report |= {"ess": ess, "episodes": settings.eval_episodes}
    print(json.dumps(report) if args.json else _in_words(report))
    if args.output:
        _save(agent, dataclasses.asdict(progress_of(checkpoint)), args.output)
    if args.plot:
        plot_trajectories(played, args.plot)
    return 0


def _play_and_adapt(
    agent: "Agent", settings: AdaptationConfig, args: argparse.Namespace
) -> tuple[dict[str, list["Episode"]], float | None]:
    from elasticrl.control import storage
    from elasticrl.control.episodes import as_replay, play
    from elasticrl.control.model import DrqModel
    from elasticrl.control.mql import Adaptation, read_replays
    from elasticrl.control.trajectories import require_plottable
    from elasticrl.envs.adapters.vectors import OneSlot
    from elasticrl.hardware.gpus import choose_device

    config: Any = agent.config
    task, model = agent.task, agent.model
    if not (args.before_only or (isinstance(model, DrqModel) and config.context_length)):
        raise UserError(
            f"{args.checkpoint} has no context encoder. Train with algorithm=drq and "
            "context_length above 0, or fine-tune this one with warmstart_from_path."
        )
    seed = secrets.randbelow(2**31) if args.seed is None else args.seed % 2**31
    first_seed = seed * (settings.eval_episodes + settings.episodes)
    env: Any = OneSlot(task.create_env(1)) if task.vectorized else task.create_env()

    def evaluate() -> list["Episode"]:
        return play(env, agent.player(greedy=True), settings.eval_episodes, first_seed)

    with closing(env):
        before = evaluate()
        if args.plot:
            require_plottable(before, args.plot)
        if args.before_only:
            return {"before": before}, None
        assert isinstance(model, DrqModel)
        checkpoint = args.checkpoint
        beside = (checkpoint if checkpoint.is_dir() else checkpoint.parent) / storage.FOLDER
        old = read_replays(args.replay or beside, model.layout, config.replay_memory)
        with model.exploring(settings.noise):
            tried = play(env, agent.player(seed), settings.episodes, first_seed + len(before))
        model.to(choose_device(config.device)).train()
        adaptation = Adaptation(model, as_replay(tried, model.layout), old, config, seed)
        adaptation.run(settings)
        return {"before": before, "after": evaluate()}, adaptation.ess


def _save(agent: "Agent", progress: dict[str, Any], path: Path) -> None:
    """The weights and the new task's settings: enough for `eval` and `warmstart_from_path`."""
    from elasticrl.run.format import contents, serialised

    state = {"model": agent.model.state_dict(), "progress": progress}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        checkpoint = contents(state, agent.config.to_flags(), sealed=not agent.config.doubts.values)
        with replacing(path) as file:
            file.writelines(serialised(checkpoint).pieces())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Change --output.") from error


def _in_words(report: dict[str, Any]) -> str:
    if "after" not in report:
        return f"Mean return {report['before']:.2f} over {report['episodes']} episodes."
    return (
        f"Mean return {report['before']:.2f} before and {report['after']:.2f} after, over "
        f"{report['episodes']} episodes each. Effective sample size {report['ess']:.3f}."
    )
