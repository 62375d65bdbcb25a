"""Runs a lone peer inside the test's own process, which saves importing torch again."""

import json
from pathlib import Path

from elasticrl.config import load_config
from elasticrl.run.folder import read_checkpoint


class NeverStop:
    signal = None

    def __bool__(self):
        return False


class Solo:
    def __init__(self, folder):
        self.savedir = folder / "run"
        self.checkpoint = self.savedir / "checkpoint.tar"

    def train(self, *settings, config="debug"):
        """The rows that it logged."""
        from elasticrl.training.launch import run_peer

        loaded = load_config(config, None, [f"savedir={self.savedir}", "seed=1", *settings])
        assert run_peer(loaded, NeverStop())
        metrics = Path(loaded.localdir, "metrics.jsonl")
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        return [json.loads(line) for line in lines]

    def state(self):
        return read_checkpoint(self.checkpoint)["learner_state"]
