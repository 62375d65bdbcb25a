"""Play episodes with a checkpoint, and report its raw returns."""

import argparse
import json
import sys

from elasticrl.cli import positive_int

EXAMPLES = """examples:
  elasticrl eval latest/checkpoint.tar --episodes 100
  elasticrl eval latest --greedy --seed 1 --json env.max_episode_steps=2000
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run's folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings to change")
    parser.add_argument(
        "--episodes", "-n", type=positive_int, default=100, metavar="N", help="(default: 100)"
    )
    parser.add_argument("--greedy", action="store_true", help="take the likeliest action")
    parser.add_argument("--seed", type=int, metavar="S", help="for environments and actions")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    import torch
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from elasticrl.reporting.text_log import ScreenHandler, logging_to
    from elasticrl.saved import load_agent
    from elasticrl.training import resources
    from elasticrl.training.evaluation import summarise

    torch.set_num_threads(1)
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    with logging_to(ScreenHandler(), "%(message)s"), bar:
        # The training machine's GPU and cores say nothing about this one's.
        agent = load_agent(args.checkpoint, ["device=auto", *args.overrides])
        task = bar.add_task("Episodes", total=args.episodes)
        returns = agent.evaluate(
            args.episodes,
            device=resources.choose_device(agent.config.device),
            seed=args.seed,
            greedy=args.greedy,
            on_episode=lambda _: bar.advance(task),
        )
    summary = summarise(returns)
    print(json.dumps(summary) if args.json else _in_words(summary))
    return 0


def _in_words(summary: dict) -> str:
    spread = "" if summary["stderr"] is None else f" ± {summary['stderr']:.2f}"
    return (
        f"Mean return {summary['mean_return']:.2f}{spread}, median {summary['median_return']:.2f}, "
        f"over {summary['episodes']} episodes."
    )
