import time

import numpy as np
import psutil


def actions(*values):
    return np.array(values, np.int64)


def snapshot(result):
    """A result as plain data, without the parts that are not valid."""
    data = {
        name: getattr(result, name).tolist()
        for name in ("reward", "done", "truncated", "interrupted", "episode_return", "env_ids")
    }
    return data | {
        "episode_length": result.episode_length.tolist(),
        "observation": {key: array.tolist() for key, array in result.observation.items()},
        "final": {
            k: array[result.truncated].tolist() for k, array in result.final_observation.items()
        },
        "info": result.info,
    }


def rollout(pool, steps=30):
    """Snapshots of a double-buffered run whose actions depend on the step alone."""
    random = np.random.default_rng(0)
    with pool:
        futures = [pool.step(batch) for batch in range(pool.num_batches)]
        results = []
        for step in range(steps * pool.num_batches):
            batch = step % pool.num_batches
            results.append(snapshot(futures[batch].arrays()))
            futures[batch] = pool.step(batch, random.integers(0, 2, pool.batch_size))
    return results


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
