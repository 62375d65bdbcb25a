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

from nle import nethack
from nle.dataset import Converter

from elasticrl.nethack.dataset import DatasetConfig, Game, GameStream, select_games
from elasticrl.nethack.dataset.reader import SCREEN, converter_buffers
from elasticrl.nethack.dataset.ttyrec import scan_file


def converter_alone(games: list[Game], args: argparse.Namespace) -> int:
    for game in games:
        buffers = converter_buffers(args.unroll_length * (2 if game.labelled else 1))
        converter = Converter(*SCREEN, 3)
        converter.load_ttyrec(str(game.path))
        for _ in range(game.frames // args.unroll_length):
            converter.convert(*buffers)
    return sum(game.frames - game.frames % args.unroll_length for game in games)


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


def stream(games: list[Game], args: argparse.Namespace) -> int:
    frames = 0
    with _open(games, args, args.batch_size, loop=False) as batches:
        while (batch := batches.get()) is not None:
            frames += int(batch["valid"].sum())
    return frames


def training_stream(games: list[Game], args: argparse.Namespace) -> int:
    """As in training: looping, with many lanes. Opening and staggering the lanes is included."""
    count = max(1, sum(game.frames for game in games) // (args.lanes * args.unroll_length))
    with _open(games, args, args.lanes, loop=True) as batches:
        return sum(int(batches.get()["valid"].sum()) for _ in range(count))


def indexing(games: list[Game], args: argparse.Namespace) -> int:
    return sum(scan_file(game.path).frames for game in games)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", help="a folder of games")
    parser.add_argument("--games", type=int, default=10, help="use at most this many")
    parser.add_argument("--batch-size", type=int, default=4, help="lanes of the single pass")
    parser.add_argument("--lanes", type=int, default=128, help="lanes of the training stream")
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
            for contestant in (converter_alone, stream, training_stream, indexing):
                started = time.process_time()
                frames = contestant(games, args)
                rates[contestant.__name__].append(frames / (time.process_time() - started))
    ratios = [a / b for a, b in zip(rates["stream"], rates["converter_alone"], strict=True)]
    result = {
        "games": len(games),
        "frames": sum(game.frames for game in games),
        "frames_per_cpu_second": {name: round(statistics.median(r)) for name, r in rates.items()},
        "stream_over_converter_alone": round(statistics.median(ratios), 3),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
