"""Batches made of whichever environments are ready."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest

from elasticrl.envs import EnvPool
from tests.envs import toys


def histories(pool, steps):
    """Each environment's results, under a policy with a memory for each: its step count."""
    seen = defaultdict(list)
    memory = np.zeros(pool.num_envs, np.int64)
    with pool:
        futures = [pool.step(batch) for batch in range(pool.num_batches)]
        while memory.min() < steps:
            for batch, future in enumerate(futures):
                result = future.arrays()
                assert len(set(result.env_ids)) == pool.batch_size
                assert len(result.info.get("tag", [])) == result.done.sum()
                for row, env_id in enumerate(result.env_ids):
                    final = result.final_observation["state"][row] * result.truncated[row]
                    values = result.reward[row], result.done[row], result.episode_return[row]
                    seen[env_id].append((*result.observation["state"][row], *final, *values))
                memory[result.env_ids] += 1
                futures[batch] = pool.step(batch, (memory[result.env_ids] + result.env_ids) % 9)
    return {env_id: history[:steps] for env_id, history in seen.items()}


@pytest.mark.parametrize(("processes", "vectorized"), [(0, False), (3, False), (2, True)])
def test_each_environment_lives_the_same_life_as_in_fixed_batches(processes, vectorized):
    create_env = toys.vector_of(toys.Counter) if vectorized else toys.Counter
    pool = EnvPool(create_env, processes, 4, 3, seed=2, vectorized=vectorized, first_ready=True)
    assert histories(pool, 20) == histories(EnvPool(toys.Counter, 0, 4, 3, seed=2), 20)


def test_a_stuck_environment_holds_up_no_batch(tmp_path):
    gate = tmp_path / "gate"
    with EnvPool(partial(toys.Gated, gate), 2, 1, 2, first_ready=True) as pool:
        futures = [pool.step(0), pool.step(1)]
        stuck, free = (future.result()["env_ids"].item() for future in futures)
        futures = [pool.step(0, np.array([1])), pool.step(1, np.array([0]))]
        for batch in [0, 1] * 5:
            assert futures[batch].wait(60)
            assert futures[batch].arrays().env_ids.tolist() == [free]
            futures[batch] = pool.step(batch, np.array([0]))
        assert futures[0].arrays().env_ids.tolist() == [free]
        assert not futures[1].done()
        gate.touch()
        late = futures[1].arrays()
        assert (late.env_ids.tolist(), late.reward.tolist()) == ([stuck], [1.5])
