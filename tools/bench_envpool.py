"""Measure EnvPool against bare loops over the same environments, interleaved, in under a minute.

python tools/bench_envpool.py [overhead] [nethack] [pong] [crowded] [uneven]
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import time
from functools import partial

import gymnasium
import numpy as np
import psutil

from elasticrl.atari.environment import atari_factory
from elasticrl.envs import EnvPool
from elasticrl.envs.config import EnvConfig
from elasticrl.envs.factory import gymnasium_factory

CORES = len(os.sched_getaffinity(0))


class Idle(gymnasium.Env):
    """Costs next to nothing, so that what is left is the pool."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.observation = np.zeros(4, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}


class Uneven(Idle):
    """Sleeps 1 ms a step, and 100 ms in the reset that ends one step in 200."""

    def reset(self, *, seed=None, options=None):
        if seed is None:
            time.sleep(0.1)
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(0.001)
        return self.observation, 0.0, self.np_random.random() < 1 / 200, False, {}


def random_actions(space, size):
    return itertools.cycle(np.random.default_rng(0).integers(0, space.n, (1009, size)))


def plain_loop(create_env, size):
    """Each loop yields the number of environment steps that it has just made."""
    envs = [create_env() for _ in range(size)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    try:
        for actions in random_actions(envs[0].action_space, size):
            for env, action in zip(envs, actions.tolist(), strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
            yield size
    finally:
        for env in envs:
            env.close()


def vector_loop(create_env, size, count=1):
    envs = [create_env(size) for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed * size)
    for env, actions in zip(
        itertools.cycle(envs), random_actions(envs[0].single_action_space, size), strict=False
    ):
        env.step(actions)
        yield size


def pool_loop(pool):
    futures = [pool.step(batch) for batch in range(pool.num_batches)]
    actions = random_actions(pool.action_space, pool.batch_size)
    for batch in itertools.cycle(range(pool.num_batches)):
        futures[batch].arrays()
        futures[batch] = pool.step(batch, next(actions))
        yield pool.batch_size


def timed(loop, seconds, helpers=()):
    """Steps a second, and steps a CPU-second of this process and `helpers`."""

    def cpu():
        return time.process_time() + sum(sum(helper.cpu_times()[:2]) for helper in helpers)

    steps, cpu_start, start = 0, cpu(), time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        steps += next(loop)
    return np.array([steps / elapsed, steps / (cpu() - cpu_start)])


@contextlib.contextmanager
def pooled(create_env, processes, batch_size, num_batches, **options):
    """Gives a function that runs the pool for some seconds, as `timed` does."""
    with EnvPool(create_env, processes, batch_size, num_batches, seed=0, **options) as pool:
        loop = pool_loop(pool)
        workers = [psutil.Process(pid) for pid in pool.worker_pids]

        def run(seconds):
            # Steps that finished while the rival ran are not this round's.
            for _ in range(num_batches):
                next(loop)
            return timed(loop, seconds, workers)

        yield run


def serve_rounds(make_loop, pipe):
    with contextlib.closing(make_loop()) as loop:
        next(loop)
        while seconds := pipe.recv():
            pipe.send(timed(loop, seconds))


@contextlib.contextmanager
def bare_on_each_core(make_loop):
    pipes, processes = [], []
    for _ in range(CORES):
        ours, theirs = multiprocessing.Pipe()
        pipes.append(ours)
        processes.append(multiprocessing.Process(target=serve_rounds, args=(make_loop, theirs)))
        processes[-1].start()
        theirs.close()

    def run(seconds):
        for pipe in pipes:
            pipe.send(seconds)
        return np.sum([pipe.recv() for pipe in pipes], axis=0) / [1, CORES]

    try:
        yield run
    finally:
        for pipe, process in zip(pipes, processes, strict=True):
            pipe.send(None)
            process.join()


def interleave(first, second, rounds, seconds):
    """Two arrays `[rounds, (wall, CPU)]` of rates."""
    first(seconds / 4), second(seconds / 4)
    pairs = np.array([(first(seconds), second(seconds)) for _ in range(rounds)])
    return pairs[:, 0], pairs[:, 1]


def compare(title, ours, baseline, target, rounds, seconds):
    with baseline as run_baseline, ours as run_ours:
        rates, base = interleave(run_ours, run_baseline, rounds, seconds)
    wall, cpu = (rates / base).T
    print(
        f"{title:<46} {np.median(rates[:, 0]):>9,.0f} vs {np.median(base[:, 0]):>9,.0f} steps/s  "
        f"ratio {np.median(wall):.2f} ({wall.min():.2f}-{wall.max():.2f}), "
        f"by CPU time {np.median(cpu):.2f}  [{target}]",
        flush=True,
    )


def overhead(rounds, seconds):
    cartpole = gymnasium_factory(EnvConfig("CartPole-v1"))
    vector = gymnasium_factory(EnvConfig("CartPole-v1", vectorized=True))
    cases = [
        ("An idle environment", Idle, plain_loop(Idle, 128), False),
        ("CartPole, against no wrappers", cartpole, plain_loop(lambda: cartpole().env, 128), False),
        ("Vector CartPole, per step of 128", vector, vector_loop(vector, 128), True),
    ]
    for title, create_env, bare, vectorized in cases:
        with pooled(create_env, 0, 128, 1, vectorized=vectorized) as run:
            rates, base = interleave(run, partial(timed, bare), 5 * rounds, seconds / 25)
        ours, own = (1e6 * (128 if vectorized else 1) / each[:, 1] for each in (rates, base))
        print(
            f"{title:<46} {statistics.median(own):6.2f} us bare, "
            f"{statistics.median(ours - own):+.2f} us in an in-process pool (CPU time)",
            flush=True,
        )


def nethack_env():
    from elasticrl.nethack.config import GameConfig
    from elasticrl.nethack.environment import nethack_factory

    return nethack_factory("challenge", GameConfig(), None, {})


def nethack(rounds, seconds):
    create_env = nethack_env()
    ours = pooled(create_env, CORES, 32 * CORES, 2)
    bare = bare_on_each_core(partial(plain_loop, create_env, 64))
    compare("NetHack, against a bare loop on each core", ours, bare, "0.90", rounds, seconds)


def pong(rounds, seconds):
    create_env = atari_factory(EnvConfig("ALE/Pong-v5"))
    ours = pooled(create_env, CORES, 8 * CORES, 2, vectorized=True)
    bare = bare_on_each_core(partial(vector_loop, create_env, 8, count=2))
    compare("Pong, against a bare loop on each core", ours, bare, "0.90", rounds, seconds)


def crowded(rounds, seconds):
    cartpole = gymnasium_factory(EnvConfig("CartPole-v1"))
    for name, create_env, size in (("NetHack", nethack_env(), 32), ("CartPole", cartpole, 64)):
        many, few = (pooled(create_env, each * CORES, size * CORES, 2) for each in (4, 1))
        title = f"{name}, four workers a core against one"
        compare(title, many, few, "no collapse", rounds, seconds / 2)


def uneven(rounds, seconds):
    ready, fixed = (pooled(Uneven, 8, 16, 2, first_ready=mode) for mode in (True, False))
    compare("Uneven, first ready against fixed batches", ready, fixed, "above 1", rounds, seconds)


def main():
    benchmarks = {each.__name__: each for each in (overhead, nethack, pong, crowded, uneven)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(benchmarks)}; default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.7, help="of each side of a round")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(benchmarks):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    print(f"{CORES} cores; medians of {arguments.rounds} rounds, their range, and [the target]")
    for name in arguments.names or benchmarks:
        benchmarks[name](arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
