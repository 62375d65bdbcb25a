"""Checkpoints of untrained policies, and environments that draw what they do."""

import json

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from elasticrl.catalog import build_model, find_task
from elasticrl.cli import main
from elasticrl.config import load_config
from elasticrl.models.auto import AutoModel
from elasticrl.run.format import contents
from tests.toys import Toy

HERE = __name__


def untrained(folder, *settings, config="debug"):
    loaded = load_config(config, None, settings)
    torch.manual_seed(0)
    state = {
        "model": build_model(loaded, find_task(loaded)).state_dict(),
        "progress": {"version": 3, "steps": 12_345, "run_id": "run", "lineage": "line"},
    }
    path = folder / "untrained.tar"
    torch.save(contents(state, loaded.to_flags()), path)
    return path


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments, status=2):
    """The one line that a command fails with."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == status
    (line,) = capsys.readouterr().err.splitlines()
    return line


class Painter(Toy):
    """Lights one more column with each of its five steps, and pays its action: 3 or 4."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = spaces.Discrete(2, start=3)

    def __init__(self, render_mode=None, broken=False, **_):
        self.render_mode, self.broken = render_mode, broken

    def advance(self, action):
        return float(action), self.t == 5

    def render(self):
        assert self.render_mode == "rgb_array"
        if self.broken and self.t == 2:
            raise ValueError("out of paint")
        frame = np.zeros((7, 9, 3), np.uint8)
        frame[:, : self.t] = 255
        return frame


class Tied(AutoModel):
    """Has one tensor under two names."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.one = self.other = torch.nn.Linear(2, 2)


gymnasium.register("Paint-v0", f"{HERE}:Painter")
PAINTER = f"env.name={HERE}:Paint-v0"
