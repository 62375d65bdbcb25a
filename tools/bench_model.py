"""Time CDGPT5 on one CPU thread, by part, on the fast path and as its plain twin.

    python tools/bench_model.py [--frames challenge|score|noise|FOLDER] [--batch-size 32]

A round is what one update costs the model: acting on an unroll frame by frame, preparation
included, and a forward and backward pass over that unroll and the frame after it. Every round has
new frames, the two forms take turns, and the figures are medians of CPU time.
"""

import argparse
import ctypes
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
import torch
from gymnasium import spaces
from nle import nethack
from rich.console import Console
from rich.table import Table
from torch import Tensor

from elasticrl.models.contract import Tensors
from elasticrl.models.fast.dense import Product
from elasticrl.models.fast.paths import FastPath, PlainPath
from elasticrl.nethack.config import GameConfig
from elasticrl.nethack.dataset import DatasetConfig, GameStream, select_games
from elasticrl.nethack.environment import TASKS, nethack_factory
from elasticrl.nethack.model_config import HihackConfig
from elasticrl.nethack.models import CDGPT5

KEYS = CDGPT5.observation_keys
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
WARM_UP_STEPS = 320

Part = Callable[[Tensors, PlainPath], Tensor]


def played(task: str, steps: int, lanes: int) -> Iterator[Tensors]:
    """Unrolls of random play, which is what an untrained policy sees."""
    rng = np.random.default_rng(0)
    create_env = nethack_factory(task, GameConfig(), None, {})

    def lane_frames(seed: int) -> Iterator[dict[str, np.ndarray]]:
        with create_env() as env:
            env.reset(seed=seed)
            while True:
                action = rng.integers(env.action_space.n)
                observation, _, terminated, truncated, _ = env.step(action)
                if done := terminated or truncated:
                    observation, _ = env.reset()
                arrays = {key: observation[key].copy() for key in KEYS}
                yield arrays | {"prev_action": action, "done": done}

    games = [lane_frames(seed) for seed in range(lanes)]
    for _ in range(WARM_UP_STEPS):
        for game in games:
            next(game)
    while True:
        rows = [[next(game) for game in games] for _ in range(steps)]
        yield {
            key: torch.from_numpy(np.array([[frame[key] for frame in row] for row in rows]))
            for key in rows[0][0]
        }


def recorded(folder: str, steps: int, lanes: int) -> Iterator[Tensors]:
    """Unrolls of recorded games, with each lane taken from a different stretch of play."""
    with tempfile.TemporaryDirectory() as scratch:
        config = DatasetConfig(dataset_path=folder, db_filename=f"{scratch}/index.db")
        sizes = {"batch_size": 1, "unroll_length": 10 * steps, "threads": 1}
        with GameStream(
            select_games(config).train, keys=nethack.ACTIONS, seed=[0], **sizes
        ) as games:
            while True:
                stretches = [games.get() for _ in range(lanes)]
                yield {
                    key: torch.from_numpy(np.hstack([each[key][:steps] for each in stretches]))
                    for key in (*KEYS, "prev_action", "done")
                }


def noise(steps: int, lanes: int) -> Iterator[Tensors]:
    """Unrolls in which nothing repeats: the fast path's worst case."""
    while True:
        yield {
            "tty_chars": torch.randint(32, 127, (steps, lanes, 24, 80), dtype=torch.uint8),
            "tty_colors": torch.randint(16, (steps, lanes, 24, 80), dtype=torch.int8),
            "tty_cursor": torch.tensor([12, 40], dtype=torch.uint8).repeat(steps, lanes, 1),
            "prev_action": torch.randint(121, (steps, lanes)),
            "done": torch.rand(steps, lanes) < 0.01,
        }


def encoders(model: CDGPT5) -> dict[str, Part]:
    def text(encoder: torch.nn.Module, rows: slice) -> Part:
        def run(inputs: Tensors, path: PlainPath) -> Tensor:
            lines = inputs["tty_chars"].flatten(0, 1)[:, rows].flatten(1)
            return encoder(lines) if model.plain else encoder.rows(lines, path, Tensor.clone).table

        return run

    def screen(inputs: Tensors, path: PlainPath) -> Tensor:
        if model.plain:
            return model.screen_encoder(model.screen.image(inputs))
        tiles = model.screen.tiles(inputs)
        return model.screen_encoder.rows(tiles, model.screen.atlas, path, Tensor.clone).table

    return {
        "top line": text(model.topline_encoder, slice(1)),
        "bottom lines": text(model.bottomline_encoder, slice(22, 24)),
        "screen": screen,
    }


def time_round(model: CDGPT5, unroll: Tensors) -> dict[tuple[str, str], float]:
    """Seconds for each (phase, part)."""
    steps, lanes = unroll["done"].shape
    frames = [{key: value[t : t + 1] for key, value in unroll.items()} for t in range(steps - 1)]
    seconds = {}

    def timed(phase: str, part: str, work: Callable[..., None], *arguments: Part) -> None:
        model.zero_grad()
        start = time.thread_time()
        with torch.set_grad_enabled(phase == "learning"):
            work(*arguments)
        seconds[phase, part] = time.thread_time() - start

    def act() -> None:
        policy, state = model.for_acting(), model.initial_state(lanes)
        for frame in frames:
            _, state = policy(frame, state)

    def learn() -> None:
        outputs, _ = model(unroll, model.initial_state(lanes))
        sum(output.square().mean() for output in outputs.values()).backward()

    def act_in_part(part: Part) -> None:
        path = FastPath(reused=True)
        for frame in frames:
            part(frame, path)

    def learn_in_part(part: Part) -> None:
        part(unroll, FastPath()).square().mean().backward()

    for phase, whole, in_part in (("acting", act, act_in_part), ("learning", learn, learn_in_part)):
        timed(phase, "whole", whole)
        for name, part in encoders(model).items():
            timed(phase, name, in_part, part)
        parts = sum(seconds[phase, name] for name in encoders(model))
        seconds[phase, "LSTM and heads"] = seconds[phase, "whole"] - parts
    return seconds


def product_flops(model: CDGPT5, unroll: Tensors) -> dict[str, float]:
    """The floating-point operations in the fast path's matrix products, for each phase."""
    multiply, total = Product.__call__, [0]

    def counted(product: Product, x: Tensor, elu: bool = False) -> Tensor:
        y = multiply(product, x, elu)
        total[0] += 2 * x.shape[1] * y.numel()
        return y

    state = model.initial_state(unroll["done"].shape[1])
    with mock.patch.object(Product, "__call__", counted):
        model.for_acting()({key: value[:-1] for key, value in unroll.items()}, state)
        acting = total[0]
        sum(map(torch.sum, model(unroll, state)[0].values())).backward()
    return {"acting": acting, "learning": total[0] - acting}


def peak_flop_rate() -> float:
    """oneDNN's best, on a large product with a rearranged weight."""
    product, x = Product(torch.randn(1024, 1024), reused=True), torch.randn(1024, 1024)
    seconds = []
    for _ in range(10):
        start = time.thread_time()
        product(x)
        seconds.append(time.thread_time() - start)
    return 2 * 1024**3 / min(seconds)


def report(samples: dict[tuple[str, ...], list[float]], steps: int) -> None:
    median = {key: statistics.median(values) for key, values in samples.items()}
    table, peak = Table("phase", "part", "plain ms", "fast ms", "ratio"), peak_flop_rate()
    lines = []
    for phase in ("acting", "learning"):
        for part in ("top line", "bottom lines", "screen", "LSTM and heads", "whole"):
            plain, fast = (1e3 * median[form, phase, part] for form in ("plain", "fast"))
            table.add_row(phase, part, f"{plain:.0f}", f"{fast:.1f}", f"{plain / fast:.1f}")
        flops, seconds = median["flops", phase], median["fast", phase, "whole"]
        lines.append(
            f"{phase}: {steps / seconds:,.0f} steps/s; {flops / steps / 1e6:.1f} MFLOP a step at "
            f"{flops / seconds / 1e9:.0f} GFLOP/s, {flops / seconds / peak:.0%} of oneDNN's "
            f"{peak / 1e9:.0f}"
        )
    Console().print(table, *lines, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time CDGPT5 by part, fast and plain.")
    parser.add_argument("--frames", default="challenge", help="a task, noise, or a folder of games")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--unroll-length", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--xxl-decoder", action="store_true")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # Keep freed memory, as peers do.
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    observations = spaces.Dict({key: spaces.Box(0, 255) for key in KEYS})
    models = {}
    for form in ("fast", "plain"):
        config = HihackConfig(cdgpt5_xxl_decoder=arguments.xxl_decoder, plain_model=form == "plain")
        models[form] = CDGPT5(observations, spaces.Discrete(121), config)

    shape = arguments.unroll_length + 1, arguments.batch_size
    source = played if arguments.frames in TASKS else recorded
    unrolls = noise(*shape) if arguments.frames == "noise" else source(arguments.frames, *shape)
    samples = defaultdict(list)
    for _ in range(8):  # oneDNN compiles code for each shape that it meets.
        time_round(models["fast"], next(unrolls))
    for _ in range(arguments.repeats):
        unroll = next(unrolls)
        for form, model in models.items():
            for key, seconds in time_round(model, unroll).items():
                samples[form, *key].append(seconds)
        for phase, flops in product_flops(models["fast"], unroll).items():
            samples["flops", phase].append(flops)
    unrolls.close()
    report(samples, arguments.unroll_length * arguments.batch_size)


if __name__ == "__main__":
    main()
