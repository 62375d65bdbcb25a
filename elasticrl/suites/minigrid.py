"""MiniGrid and BabyAI, whose ids exist only once their package is imported."""

import dataclasses
from typing import Any

from elasticrl.envs.family import GymnasiumIds
from elasticrl.errors import import_extra


class MiniGrid(GymnasiumIds):
    def __init__(self, config: Any) -> None:
        import_extra("minigrid", "minigrid")
        env = dataclasses.replace(config.env, name=f"minigrid:{config.env.name.split(':')[-1]}")
        super().__init__(dataclasses.replace(config, env=env))
