import copy

import pytest
import torch
from gymnasium import spaces
from torch import nn

from elasticrl.algorithms.config import OptimizerConfig
from elasticrl.algorithms.optimizers.clipped import ClippedAdam
from elasticrl.algorithms.optimizers.hidden import hidden_weights
from elasticrl.algorithms.optimizers.named import arithmetic_fingerprint, build_optimizer
from elasticrl.config import Config, load_config
from elasticrl.training.assembly import assemble
from tests.toys import Toy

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
        results.append(
            (model[2].weight.tolist(), arithmetic_fingerprint(torch.device("cpu"), CONFIG))
        )
    assert results[0] == results[1]


@pytest.mark.parametrize(("steps", "rate"), [(0, 0.01), (750, 0.0025), (2000, 0.0)])
def test_annealing_follows_global_steps(steps, rate):
    config = OptimizerConfig(total_steps=1000, adam_learning_rate=0.01, anneal_learning_rate=True)
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    ClippedAdam([weight], config).step(steps)
    assert weight.item() == pytest.approx(-rate, abs=1e-7)


class Grouped(nn.Sequential):
    def parameter_groups(self):
        return [{"params": self[0].parameters(), "lr_scale": 0.5, "weight_decay": 0.0}]


def torchs_own(name, twin):
    """As a user would set them up."""
    slow = {"lr": 0.005, "weight_decay": 0.0}
    groups = [{"params": twin[0].parameters(), **slow}, {"params": twin[2:].parameters()}]
    usual = {"lr": 0.01, "weight_decay": 0.1}
    if name == "muon":
        groups[1]["params"] = [twin[2].bias, *twin[3].parameters()]
        muon = torch.optim.Muon([twin[2].weight], adjust_lr_fn="match_rms_adamw", **usual)
        return [muon, torch.optim.AdamW(groups, eps=1e-7, **usual)]
    kind, options = {
        "adam": (torch.optim.Adam, {"eps": 1e-7}),
        "adamw": (torch.optim.AdamW, {"eps": 1e-7}),
        "rmsprop": (torch.optim.RMSprop, {"eps": 1e-6, "momentum": 0.5}),
        "torch.optim:SGD": (torch.optim.SGD, {}),
    }[name]
    return [kind(groups, **usual, **options)]


@pytest.mark.parametrize("name", ["adam", "adamw", "rmsprop", "muon", "torch.optim:SGD"])
def test_each_optimizer_is_torchs_own_with_groups_and_resumes_bit_for_bit(name):
    config = Config(optimizer=name, adam_learning_rate=0.01, weight_decay=0.1, rms_momentum=0.5)
    torch.manual_seed(0)
    head = nn.Linear(300, 3)
    model, twin = Grouped(*network(), head), network().append(copy.deepcopy(head))
    ours, theirs = build_optimizer([model], config), torchs_own(name, twin)
    for _ in range(3):
        give_gradients(0.001, model, twin)
        ours.step(0)
        for optimizer in theirs:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())

    other = copy.deepcopy(model)
    (resumed := build_optimizer([other], config)).load_state_dict(ours.state_dict())
    give_gradients(1.0, model, other)
    for threads, optimizer in ((3, ours), (1, resumed)):
        torch.set_num_threads(threads)
        optimizer.step(0)
    both = ([*model.parameters(), *ours.moments()], [*other.parameters(), *resumed.moments()])
    torch.testing.assert_close(*both, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "hidden"),
    [
        (["env.name=Taxi-v3", "hidden_size=32"], ["trunk.mlp.0", "trunk.mlp.1"]),
        (["use_lstm=true", "hidden_layers=1"], ["trunk.mlp.0", "core", "core"]),
        (
            ["env.name=tests.algorithms.test_optimizer:Piano", "separate_baseline=true"],
            ["trunk.mlp.0", "trunk.mlp.1", "baseline_trunk.mlp.0", "baseline_trunk.mlp.1"],
        ),
    ],
)
def test_muon_gets_only_hidden_layers(settings, hidden):
    config = load_config("debug", None, ["optimizer=muon", *settings])
    replica = assemble(config, None, torch.device("cpu")).replica
    model, optimizer = replica.runner.model, replica.algorithm.optimizer
    give_gradients(1.0, model)
    optimizer.step(0)
    names = [name.rpartition(".")[0] for name, _ in model.named_parameters()]
    saved = optimizer.state_dict()
    assert [names[n] for n, each in saved["state"].items() if "momentum_buffer" in each] == hidden

    for number, each in enumerate(model.parameters()):  # as when it took every matrix
        if each.ndim == 2:
            saved["state"][number] = {"momentum_buffer": torch.ones_like(each)}
    optimizer.load_state_dict(saved)
    assert optimizer.step(0).isfinite()


def test_the_end_of_a_tower_is_a_head():
    def tower(outputs):
        return nn.Sequential(nn.Linear(376, 64), nn.Tanh(), nn.Linear(64, outputs))

    model = nn.ModuleDict({"actor": tower(17), "critic": tower(1)})
    assert hidden_weights(model) == {model["actor"][0].weight, model["critic"][0].weight}


class Piano(Toy):
    """It has as many keys as a hidden layer has units."""

    action_space = spaces.Discrete(16)


class Counting(torch.optim.Optimizer):
    """Keeps state that belongs to no one parameter."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "k": 0})

    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["k"] += 1
            for parameter in group["params"]:
                parameter.fill_(10 * group["k"] + self.state["calls"])


def test_an_optimizers_state_outside_its_parameters_is_passed_on():
    config, model = Config(optimizer=f"{__name__}:Counting"), nn.Linear(1, 1)
    first, second = build_optimizer([model], config), build_optimizer([model], config)
    first.step(0)
    second.load_state_dict(first.state_dict())
    second.step(0)
    assert model.weight.item() == 22


def test_a_classs_own_weight_decay_gives_way_to_the_setting():
    model = nn.Linear(1, 1)
    before = model.weight.item()
    build_optimizer([model], Config(optimizer="torch.optim:AdamW", adam_learning_rate=1)).step(0)
    assert model.weight.item() == before


def test_any_optimizer_takes_the_clipped_gradient():
    model = nn.Linear(1, 1, bias=False)
    before, model.weight.grad = model.weight.item(), torch.tensor([[100.0]])
    build_optimizer([model], Config(optimizer="torch.optim:SGD", adam_learning_rate=1)).step(0)
    assert model.weight.item() == pytest.approx(before - 4)


def test_a_run_may_change_its_optimizer(solo, capsys):
    solo.train("total_steps=32")
    assert solo.train("total_steps=64", "optimizer=rmsprop")[-1]["model_version"] == 2
    assert "starts afresh" in capsys.readouterr().err
