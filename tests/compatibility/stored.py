"""The files that earlier code wrote, and what its models computed."""

import json
from pathlib import Path

import torch

import elasticrl

STORED = Path(__file__).with_name("format_1")


@torch.no_grad()
def assert_computes_what_it_did(path, name):
    recorded = json.loads((STORED / f"{name}_outputs.json").read_text())
    inputs, expected = (
        {key: torch.tensor(value) for key, value in recorded[side].items()}
        for side in ("inputs", "outputs")
    )
    model = elasticrl.load_model(path)
    torch.testing.assert_close(model(inputs, model.initial_state(1))[0], expected)
