"""The trainer on a GPU; or where ELASTICRL_TEST_DEVICE says: `standin`, or `cpu` to rehearse."""

import os
import statistics

import numpy as np
import pytest
import torch

from elasticrl.algorithms.outliers import Outliers
from elasticrl.catalog import find_task
from elasticrl.config import load_config
from elasticrl.errors import UserError
from elasticrl.hardware.devices import require_agreement
from elasticrl.models import cores, stretches
from elasticrl.models.encoders import Symbols
from elasticrl.models.probe import _about_steps, _made_up
from elasticrl.models.stepping import Stepper
from elasticrl.saved import load_agent
from elasticrl.stats import Statistics
from elasticrl.training import launch
from elasticrl.training.assembly import assemble

DEVICE = os.environ.get("ELASTICRL_TEST_DEVICE", "cuda" if torch.cuda.is_available() else None)
pytestmark = pytest.mark.skipif(not DEVICE, reason="needs a GPU")
off_the_cpu = pytest.mark.skipif(DEVICE == "cpu", reason="the CPU has no such path")


@pytest.fixture(scope="module", autouse=True)
def device():
    found = torch.device(DEVICE) if DEVICE != "standin" else None
    if not found:
        from tests.stand_in.device import register

        found, _libraries = register()
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE != "cuda":
            patch.setattr(launch, "choose_device", lambda _: found)
        yield found


@pytest.fixture
def runner(device):
    config = load_config("debug", None, ["use_lstm=true", "seed=1"])
    runner = assemble(config, None, device).replica.runner
    spaces = find_task(config).observations
    frames = {key: runner.upload(_made_up(spaces[key])) for key in runner.model_keys}
    runner.frames = frames | _about_steps(runner)
    runner.capture_acting()
    return runner


@torch.no_grad()
def act_through_updates(runner, updates):
    """Each step must be what the model gives with the weights as they are then."""
    state = tuple(each.to(runner.device) for each in runner.model.initial_state(2))
    for _ in range(updates):
        for t in range(3):
            frame = {key: each[t : t + 1] for key, each in runner.frames.items()}
            outputs, after = runner.step(frame, state)
            require_agreement((outputs, after), runner.forward(frame, state))
            state = after
        for parameter in runner.model.parameters():
            parameter.add_(torch.randn(parameter.shape).to(runner.device), alpha=0.2)
        runner.weights_changed()


@off_the_cpu
def test_quick_a_misplaced_tensor_fails(device):
    with pytest.raises(RuntimeError, match=DEVICE):
        torch.ones(2, device=device) + torch.ones(2)


@off_the_cpu
def test_quick_a_graph_follows_the_inputs_and_the_weights(runner, caplog):
    act_through_updates(runner, 6)
    assert "turned off" not in caplog.text


@off_the_cpu
@pytest.mark.parametrize("autocast", [False, True])
def test_quick_the_lstm_runs_in_stretches_in_the_type_that_was_asked_for(device, autocast, caplog):
    lstm, state = cores.EpisodicLSTM(4, 8).to(device), tuple(torch.ones(2, 1, 3, 8).to(device))
    features, done = torch.ones(5, 3, 4).to(device), torch.eye(5, 3).bool().to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        outputs, _ = lstm.unroll(features, done, state)
    assert outputs.dtype == (torch.bfloat16 if autocast else torch.float32)
    assert "turned off" not in caplog.text


@off_the_cpu
def test_quick_wrong_stretches_give_way_with_one_warning(runner, caplog, monkeypatch):
    of = stretches.Stretches.of
    monkeypatch.setattr(stretches.Stretches, "of", lambda done: of(done & False))
    cores._stretches_work.cache_clear()
    try:
        for _ in range(2):
            runner.forward(
                runner.frames, [s.to(runner.device) for s in runner.model.initial_state(2)]
            )
    finally:
        cores._stretches_work.cache_clear()
    assert caplog.text.count("whole stretches is turned off") == 1


@pytest.mark.parametrize(
    "settings",
    [
        "cuda_graph=true",
        "autocast=true",
        pytest.param("compile=true", marks=off_the_cpu),
        "algorithm=ppo",
        "overlap_acting=true acting_stream=false",
        "overlap_acting=true acting_stream=true overlap_reducing=true",
        "first_ready=true num_actor_cpus=2",
    ],
)
def test_a_memory_task_is_learned_on_the_gpu_and_played_on_the_cpu(solo, settings, caplog):
    sizes = ("actor_batch_size=16", "batch_size=16", "virtual_batch_size=16", "unroll_length=4")
    task = ("env.name=tests.toys:Recall-v0", "use_lstm=true", "adam_learning_rate=0.01")
    solo.train("total_steps=16000", *sizes, *task, *settings.split())
    assert "turned off" not in caplog.text
    assert statistics.fmean(load_agent(solo.checkpoint).evaluate(100, seed=1)) > 0.9


@pytest.mark.parametrize(
    "settings",
    [
        "env.name=score model=CDGPT5",
        "env.name=score model=HierarchicalTransformerLSTM autocast=true",
        "env.name=ALE/Pong-v5 model=auto",
    ],
)
def test_the_large_models_train_and_resume(solo, settings, caplog):
    if "ALE" in settings:
        pytest.importorskip("ale_py")
    for steps in (64, 128):
        last = solo.train(f"total_steps={steps}", *settings.split())[-1]
        assert last["model_version"] == steps // 32
        assert last["global/dropped_non_finite_gradients"] == 0
    assert "turned off" not in caplog.text


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_gpu_and_a_cpu_learn_together(lab):
    settings = (f"connect={lab.broker().address}", "min_peers=2")
    peers = [
        lab.peer(name, *settings, f"device={name}", config="cartpole") for name in ("cuda", "cpu")
    ]
    assert "arithmetic differs" in "".join(peer.wait() for peer in peers)
    assert all(peer.rows()[-1]["local/env_train_steps"] for peer in peers)
    assert statistics.fmean(load_agent(lab.checkpoint).evaluate(32, seed=1)) >= 475


@off_the_cpu
def test_quick_a_symbol_out_of_range_is_named_before_the_device_sees_it(device, monkeypatch):
    monkeypatch.setattr(Symbols, "forward", lambda *_: pytest.fail("the device saw it"))
    config = load_config("debug", None, ["env.name=FrozenLake-v1"])
    stepper = Stepper(assemble(config, None, device).replica.runner, 1, None)
    with pytest.raises(UserError, match="values from 16 to 16, and its space allows 0 to 15"):
        stepper.step({"state": np.array([16])}, np.zeros(1, np.float32), np.ones(1, bool))


@off_the_cpu
def test_quick_each_normaliser_reads_only_its_own_earlier_finding(device, caplog):
    outliers, ids = Outliers(Statistics()), torch.zeros(1, 1, dtype=torch.int64).to(device)
    wild = torch.full((1, 1, 1), 1e9).to(device)
    for finder, expected in (("one", False), ("other", False), ("one", True)):
        outliers._report("an observation", wild, wild > 0, ids, finder)
        wild.sum().item()  # a batch's own wait
        assert ("far beyond" in caplog.text) is expected


@off_the_cpu
def test_quick_a_graphs_inputs_are_copied_by_their_type(runner, monkeypatch):
    copy, kinds = torch._foreach_copy_, []

    def noting(targets, sources):
        kinds.append({each.dtype for each in targets})
        copy(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", noting)
    act_through_updates(runner, 1)
    assert {len(each) for each in kinds} == {1}


@pytest.mark.parametrize("own_stream", ["true", "false"])
def test_quick_a_trainer_that_overlaps_acting_and_reducing(solo, own_stream, caplog):
    overlapping = "overlap_acting=true", "overlap_reducing=true", f"acting_stream={own_stream}"
    last = solo.train("total_steps=320", "use_lstm=true", *overlapping)[-1]
    assert last["model_version"] == 10 and not last["global/dropped_non_finite_gradients"]
    assert "turned off" not in caplog.text


# Last, since a capture that fails may leave torch's allocator in its mode.
@off_the_cpu
@pytest.mark.parametrize("flaw", ["reads Python", "reads the device"])
def test_quick_a_graph_that_would_be_wrong_gives_way_with_one_warning(runner, caplog, flaw):
    forward, scale, changed = runner.model.forward, [1.0], runner.weights_changed

    def flawed(inputs, state):
        outputs, state = forward(inputs, state)
        factor = scale[0] if flaw == "reads Python" else inputs["reward"].sum().item()
        return outputs | {"baseline": outputs["baseline"] + factor}, state

    runner.model.forward = flawed
    runner.weights_changed = lambda: (scale.insert(0, scale[0] + 0.02), changed())
    act_through_updates(runner, 3)
    assert caplog.text.count("(cuda_graph) is turned off") == 1
