"""A corridor that only swarming gets to the end of.

    python -m elasticrl.experiment --config-name debug env.name=examples.corridor:Corridor-v0 \
        swarm_states=3 swarm_interval=256 actor_batch_size=16 total_steps=20000

Of four actions, one leads on and the others fall back to the last doorway. The only reward is at
the far end, which a random walk reaches too rarely to learn from.
"""

import gymnasium
import numpy as np

ROOMS, ROOM_LENGTH, PATIENCE = 8, 3, 30


class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(ROOMS * ROOM_LENGTH + 1)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.coins = 0, int(self.np_random.integers(1000))
        return self.position, {}

    def step(self, action):
        leads_on = action == self.position % 4
        self.position = self.position + 1 if leads_on else self.progress() * ROOM_LENGTH
        self.coins += int(self.np_random.integers(2))  # so that saved states differ
        arrived = self.progress() == ROOMS
        return self.position, float(arrived), arrived, False, {}

    # The three hooks.

    def progress(self):
        return self.position // ROOM_LENGTH

    def save_state(self):
        return np.array([self.position, self.coins]).tobytes()

    def load_state(self, state):
        self.position, self.coins = np.frombuffer(state, int).tolist()
        return self.position


gymnasium.register("Corridor-v0", f"{__name__}:Corridor", max_episode_steps=PATIENCE)
