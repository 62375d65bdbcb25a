import copy

import pytest
import torch
from torch import nn

from elasticrl.algorithms.config import OptimizerConfig
from elasticrl.algorithms.optimizer import ClippedAdam, arithmetic_fingerprint

CONFIG = OptimizerConfig(adam_learning_rate=0.01, grad_norm_clipping=4)


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 5, 2), nn.Linear(7, 3), nn.Linear(300, 300))
    layers[1].requires_grad_(False)
    return layers.to(memory_format=torch.channels_last)


def give_gradients(scale, *models):
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        gradient = scale * torch.randn(parameters[0].shape)
        for parameter in parameters:
            parameter.grad = gradient.clone() if parameter.requires_grad else None


def step_both(ours, theirs, model, twin):
    for scale in (1.0, 0.001, 0.1):  # above and below the clipping norm
        give_gradients(scale, model, twin)
        norm = nn.utils.clip_grad_norm_(twin.parameters(), CONFIG.grad_norm_clipping)
        theirs.step()
        torch.testing.assert_close(ours.step(0), norm)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_it_is_clipping_and_torchs_adam_and_each_reads_the_others_state():
    model, twin = network(), network()

    def fresh():
        plain = torch.optim.Adam(twin.parameters(), lr=0.01, eps=CONFIG.adam_eps)
        return ClippedAdam(model.parameters(), CONFIG), plain

    ours, theirs = fresh()
    step_both(ours, theirs, model, twin)
    ours_again, theirs_again = fresh()
    ours_again.load_state_dict(theirs.state_dict())
    theirs_again.load_state_dict(copy.deepcopy(ours.state_dict()))
    step_both(ours_again, theirs_again, model, twin)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    results = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        model = network()
        optimizer = ClippedAdam(model.parameters(), CONFIG)
        give_gradients(1.0, model)
        optimizer.step(0)
        results.append((model[2].weight.tolist(), arithmetic_fingerprint(torch.device("cpu"))))
    assert results[0] == results[1]


@pytest.mark.parametrize(("steps", "rate"), [(0, 0.01), (750, 0.0025), (2000, 0.0)])
def test_annealing_follows_global_steps(steps, rate):
    config = OptimizerConfig(total_steps=1000, adam_learning_rate=0.01, anneal_learning_rate=True)
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    ClippedAdam([weight], config).step(steps)
    assert weight.item() == pytest.approx(-rate, abs=1e-7)
