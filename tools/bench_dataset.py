"""Frames per CPU-second of the dataset reader, against NLE's converter alone on the same games.

    python tools/bench_dataset.py data/hihack

The contestants take turns, and each reads every game once a round. CPU time is that of all threads.
The converter alone fills one reused buffer and yields no labels; in version 4 games only its real
frames are counted, not the extra screen that it makes of each strategy record.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from operator import truediv

from nle import nethack
from nle.dataset import Converter

from elasticrl.nethack.dataset import DatasetConfig, Game, GameStream, select_games
from elasticrl.nethack.dataset.reader import SCREEN, converter_buffers
from elasticrl.nethack.dataset.ttyrec import scan_file


def converter_alone(games: list[Game], args: argparse.Namespace) -> float:
    started = time.process_time()
    for game in games:
        buffers = converter_buffers(args.unroll_length * (2 if game.labelled else 1))
        converter = Converter(*SCREEN, 3)
        converter.load_ttyrec(str(game.path))
        for _ in range(game.frames // args.unroll_length):
            converter.convert(*buffers)
    return _rate(sum(game.frames - game.frames % args.unroll_length for game in games), started)


def single_pass(games: list[Game], args: argparse.Namespace) -> float:
    """As in evaluation: exactly the converter's frames, with start-up and padding included."""
    frames, started = 0, time.process_time()
    with _open(games, args, lanes=4, loop=False) as batches:
        while (batch := batches.get()) is not None:
            frames += int(batch["valid"].sum())
    return _rate(frames, started)


def training(games: list[Game], args: argparse.Namespace) -> float:
    """As many frames from a looping stream, timed from its first batch."""
    count = max(1, sum(game.frames for game in games) // (args.batch_size * args.unroll_length))
    with _open(games, args, lanes=args.batch_size, loop=True) as batches:
        batches.get()
        started = time.process_time()
        return _rate(sum(int(batches.get()["valid"].sum()) for _ in range(count)), started)


def indexing(games: list[Game], args: argparse.Namespace) -> float:
    started = time.process_time()
    return _rate(sum(scan_file(game.path).frames for game in games), started)


def _rate(frames: int, started: float) -> float:
    return frames / (time.process_time() - started)


def _open(games: list[Game], args: argparse.Namespace, lanes: int, loop: bool) -> GameStream:
    return GameStream(
        games,
        batch_size=lanes,
        unroll_length=args.unroll_length,
        keys=nethack.ACTIONS,
        seed=[0],
        threads=args.threads,
        loop=loop,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", help="a folder of games")
    parser.add_argument("--games", type=int, default=10, help="use at most this many")
    parser.add_argument("--batch-size", type=int, default=128, help="of the looping stream")
    parser.add_argument("--unroll-length", type=int, default=32)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        config = DatasetConfig(
            dataset_path=args.path,
            db_filename=f"{scratch}/bench",
            dataset_restrict_to_n_rngs=args.games,
            dataset_holdout=0,
        )
        games = select_games(config, "@").train
        for _ in range(args.rounds):
            for contestant in (converter_alone, single_pass, training, indexing):
                rates[contestant.__name__].append(contestant(games, args))
    result = {
        "games": len(games),
        "frames": sum(game.frames for game in games),
        "frames_per_cpu_second": {name: round(statistics.median(r)) for name, r in rates.items()},
        "share_of_converter_alone": {
            name: round(statistics.median(map(truediv, rates[name], rates["converter_alone"])), 3)
            for name in ("single_pass", "training")
        },
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
