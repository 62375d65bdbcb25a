"""Measure `nethack_small` against the bare game, replaying the very keys that it pressed.

Each round trains a peer on each core, starting from a trained agent, and then replays each
peer's games on its core with no trainer. Run it on Linux, on an otherwise idle machine.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, closing, redirect_stderr, suppress
from dataclasses import dataclass, field
from pathlib import Path

from nle import nethack
from rivals import report
from rivals.rehearsal import KeyLogger
from rivals.workloads import AGENT

from elasticrl.cli import main as command
from elasticrl.cluster import Broker
from elasticrl.config import load_config
from elasticrl.nethack.commands import Commands
from elasticrl.nethack.environment import nethack_factory
from elasticrl.nethack.game import NetHackEnv

RECIPE = "nethack_small"
TARGET = 0.6
MOST_STRAYED = 0.05


@dataclass
class Played:
    """One game, as far as it went."""

    seeds: tuple[int, int]
    #: The keys of each step.
    steps: list[bytes] = field(default_factory=list)
    last_turn: int = 0


def train(core: int, settings: list[str]) -> tuple[float, list[list[Played]]]:
    """A peer's seconds from its first step to its last, and the games of each environment."""
    os.sched_setaffinity(0, {core})
    games: dict[NetHackEnv, list[Played]] = {}
    moments = []
    reset, step = NetHackEnv.reset, NetHackEnv.step

    def logged_reset(game, **options):
        commands: Commands = game._step.__self__
        commands._game = KeyLogger(game.game.nethack._pynethack)
        first = reset(game, **options)
        games.setdefault(game, []).append(Played(game.game.get_seeds()[:2]))
        return first

    def logged_step(game, action):
        result, keys, played = step(game, action), game._step.__self__._game.keys, games[game][-1]
        played.steps.append(bytes(keys))
        played.last_turn = game._arrays["blstats"].item(nethack.NLE_BL_TIME)
        keys.clear()
        moments.append(time.perf_counter())
        return result

    NetHackEnv.reset, NetHackEnv.step = logged_reset, logged_step
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        tempfile.TemporaryFile("w+") as log,
    ):
        with redirect_stderr(log):
            status = command(["train", "--config-name", RECIPE, "local_peers=1", *settings])
        if status:
            log.seek(0)
            raise RuntimeError(log.read())
    return moments[-1] - moments[0], [each for each in games.values() if each[0].steps]


def replay_lane(task, games: list[Played], strayed: list[Played]):
    """Pauses after each step. NetHack draws a few things from the clock, so a game may stray."""
    press = task.nethack._pynethack.step
    for game in games:
        task.seed(*game.seeds, reseed=False)
        task.reset()
        with suppress(RuntimeError):  # it has ended early
            for keys in game.steps:
                yield
                for key in keys:
                    press(key)
        turn = task.nethack._obs_buffers["blstats"][nethack.NLE_BL_TIME]
        if game.steps and turn != game.last_turn:
            strayed.append(game)


def replay(core: int, lanes: list[list[Played]], side_by_side: bool) -> float:
    """Seconds for these games, with nothing but NLE's lowest layer."""
    os.sched_setaffinity(0, {core})
    config = load_config(RECIPE)
    create = nethack_factory(config.env.name, config, None, config.env.kwargs)
    if not side_by_side:
        lanes = [[game for lane in lanes for game in lane]]
    strayed: list[Played] = []
    running = [replay_lane(create().game, lane, strayed) for lane in lanes]
    for lane in running:
        next(lane)
    began = time.perf_counter()
    while running:
        running = [lane for lane in running if next(lane, True) is None]
    seconds, games = time.perf_counter() - began, sum(map(len, lanes))
    if strayed:
        print(f"{len(strayed)} of {games} replays strayed from their games.", file=sys.stderr)
    if len(strayed) > MOST_STRAYED * games:
        raise RuntimeError("The replay is not of the games that were played.")
    return seconds


def on_each_core(function, *arguments) -> list:
    cores = sorted(os.sched_getaffinity(0))
    with ProcessPoolExecutor(len(cores), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, cores, *arguments))


def one_round(agent: Path, steps_a_core: int) -> list[float]:
    """Steps a second, summed over the cores: training, and the two replays."""
    peers = len(os.sched_getaffinity(0))
    with closing(Broker()) as broker:
        broker.listen("127.0.0.1:0")
        settings = [f"connect={broker.address}", f"min_peers={peers}", "device=cpu"]
        settings += [f"warmstart_from_path={agent}", f"total_steps={steps_a_core * peers}"]
        seconds, lanes = zip(*on_each_core(train, [settings] * peers), strict=True)
    steps = [sum(len(game.steps) for lane in each for game in lane) for each in lanes]
    bare = [on_each_core(replay, lanes, [together] * peers) for together in (False, True)]
    return [sum(n / t for n, t in zip(steps, each, strict=True)) for each in (seconds, *bare)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", type=Path, default=AGENT, help="the weights to start from")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=50_000, help="for each core, in a round")
    args = parser.parse_args()
    print(f"{report.hardware()}.")
    rounds = []
    for _ in range(args.rounds):
        rounds.append(one_round(args.agent.resolve(), args.steps))
        print(", ".join(f"{rate:,.0f}" for rate in rounds[-1]), file=sys.stderr)
    titles = ("Training", "Bare, one game at a time", "Bare, as many games at once as a peer has")
    rows, shares = [], []
    for index, title in enumerate(titles):
        shares.append([rates[0] / rates[index] for rates in rounds])
        rate, share = (statistics.median(each) for each in ([r[index] for r in rounds], shares[-1]))
        spread = f"{share:.2f} ({min(shares[-1]):.2f} to {max(shares[-1]):.2f})"
        rows.append([title, f"{rate:,.0f}", spread if index else ""])
    print(report.table([RECIPE, "Median steps/s", "Training's share of it"], rows))
    is_met = min(map(statistics.median, shares[1:])) >= TARGET
    print(f"\nTarget, {TARGET} of the faster replay: {report.verdict(is_met)}.")


if __name__ == "__main__":
    main()
