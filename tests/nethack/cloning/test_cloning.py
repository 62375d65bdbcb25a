"""Cloning from the sample games, and starting from hihack's weights."""

import math
import statistics
from pathlib import Path

import pytest
import torch
import yaml

from elasticrl.config import load_config
from elasticrl.errors import UserError
from elasticrl.nethack.cloning import losses
from elasticrl.run.folder import read_checkpoint
from elasticrl.saved import load_agent
from elasticrl.training.assembly import assemble
from tests.integration.lab import assert_agreement
from tests.nethack.play import MODELS
from tests.shared_data import reference, shared_path

TINY = (
    *("actor_batch_size=2", "num_actor_batches=1", "batch_size=2", "virtual_batch_size=2"),
    *("unroll_length=4", "num_actor_cpus=0", "cdgpt5_xxl_decoder=false"),
    *("num_transformer_layers=1", "checkpoint_history_keep=0"),
)


@pytest.fixture(scope="module")
def games(tmp_path_factory):
    index = tmp_path_factory.mktemp("index") / "games.db"
    return (
        *(f"dataset_path={shared_path('ttyrecs/hihack')}", f"db_filename={index}"),
        *("supervised_loss=1", "ttyrec_batch_size=2", "ttyrec_unroll_length=4", "ttyrec_cpus=1"),
    )


def test_masked_labels_add_no_loss_and_the_labelled_head_is_the_one_trained():
    heads = torch.randn(1, 3, 13, 5, requires_grad=True)
    mixture = torch.randn(1, 3, 5, requires_grad=True)
    outputs = {"strategy_policy_logits": heads, "policy_logits": mixture}
    logits = losses.action_logits(outputs, torch.tensor([[2, -1, 7]]))
    each = losses.cross_entropy(logits, torch.tensor([[4, 0, -1]]))
    each.sum().backward()
    assert each[0, 0].item() == pytest.approx(-heads[0, 0, 2].log_softmax(0)[4].item())
    assert heads.grad.abs().sum(-1).nonzero().tolist() == [[0, 0, 2]]
    assert mixture.grad.abs().sum(-1).nonzero().tolist() == [[0, 1]]


def test_micro_batches_give_the_whole_batchs_gradient_and_memory(games):
    gradients = []
    for size in ("null", 1):
        settings = (*TINY, *games, "behavioural_clone=true", "model=HierarchicalLSTM", "seed=1")
        config = load_config("nethack", None, [*settings, f"micro_batch_size={size}"])
        replica = assemble(config, None, torch.device("cpu")).replica
        replica.algorithm.start([1])
        for _ in range(2):
            for loss in replica.algorithm.losses(replica.algorithm.next_batch(), 0):
                loss.value.backward()
        replica.algorithm.close()
        gradients.append([each.grad for each in replica.runner.model.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("env_steps", [0, 6])
def test_cloning_counts_frames_and_runs_environments_only_when_asked(solo, games, env_steps):
    settings = ("behavioural_clone=true", f"cloning_env_steps={env_steps}", "total_steps=24")
    last = solo.train(*TINY, *games, *settings, config="nethack")[-1]
    assert last["model_version"] == 3
    assert last["global/env_act_steps"] in (2 * env_steps, 3 * env_steps)
    assert last["global/supervised_action_loss"] == pytest.approx(math.log(121), abs=0.5)
    assert last["global/policy_loss"] is None
    assert 0 <= last["global/heldout_action_majority"] <= 1


@pytest.fixture
def hihack_checkpoint(tmp_path):
    """With the recorded layout, and made-up numbers."""

    def build(node):
        if not isinstance(node, dict):
            return [build(item) for item in node] if isinstance(node, list) else node
        if "$tensor" in node:
            return (
                torch.tensor(node["value"]) if "value" in node else torch.rand(node["shape"]) / 99
            )
        if "$tuple" in node:
            return tuple(node["$tuple"])
        key = int if node.get("$keys") == "int" else str
        return {key(name): build(value) for name, value in node.items() if name[0] != "$"}

    return build(reference("checkpoint_layout")["checkpoint"])


@pytest.mark.parametrize("layout", ["nested", "flat"])
def test_hihacks_checkpoints_evaluate_warm_start_and_resume(
    solo, hihack_checkpoint, layout, capsys
):
    state, flags = hihack_checkpoint["learner_state"], hihack_checkpoint["flags"]
    flat = {"model": state["model"], "flags": flags | {"model": "FlatTransformer"}}
    solo.savedir.mkdir()
    torch.save(hihack_checkpoint if layout == "nested" else flat, solo.checkpoint)

    agent = load_agent(solo.checkpoint, ["env.max_episode_steps=3", "num_actor_cpus=0"])
    assert len(agent.evaluate(2)) == 2
    assert agent.config.legacy_reverse_video

    frozen = (*TINY, "adam_learning_rate=0")
    warm = (f"warmstart_from_path={solo.checkpoint}", "savedir=warm", "model=HierarchicalLSTM")
    assert solo.train(*frozen, *warm, "total_steps=8", config="nethack")[-1]["model_version"] == 1
    assert "Scores depend on the atlas" in capsys.readouterr().err

    version, steps = (6, 6144) if layout == "nested" else (0, 0)
    solo.train(*frozen, f"total_steps={steps + 8}", config="nethack")
    resumed = solo.state()
    assert resumed["model_version"] == resumed["optimizer"]["state"][3]["step"] == version + 1
    for ours in (resumed, read_checkpoint("warm")["learner_state"]):
        assert torch.equal(ours["model"]["policy.weight"], state["model"]["policy.weight"])


def test_hihacks_own_config_file_trains(solo, games, hihack_checkpoint):
    flags = hihack_checkpoint["flags"] | {"wandb": True, "supervised_loss": 1}
    Path("experiment_config.yaml").write_text(yaml.safe_dump(flags))
    settings = (*TINY, *games, "connect=null", "wandb=false", "total_steps=8")
    last = solo.train(*settings, config="experiment_config.yaml")[-1]
    assert last["global/supervised_action_loss"] > 0
    assert last["global/baseline_loss"] > 0


def test_a_trained_lstm_is_taken_frozen_and_refused_where_it_does_not_fit(
    solo, hihack_checkpoint, capsys
):
    torch.save(hihack_checkpoint, "lstm.tar")
    settings = (*TINY, "pt_lstm_hs=true", "pt_lstm_hs_path=lstm.tar", "total_steps=16")
    with pytest.raises(UserError, match=r"core.weight_ih_l0' is \[2048, 896\] there"):
        solo.train(*settings, "model=HierarchicalLSTM", config="nethack")
    solo.train(*settings, "lstm_hs_grad_on=false", config="nethack")
    assert "Took 26 tensors" in capsys.readouterr().err
    theirs, ours = hihack_checkpoint["learner_state"]["model"], solo.state()
    kept = {name for name in theirs if torch.equal(theirs[name], ours["model"][name])}
    assert kept == {name for name in theirs if not name.startswith(("policy", "baseline"))}
    assert len(ours["optimizer"]["state"]) == 4


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("model", MODELS)
def test_each_model_clones_on_two_peers_and_resumes_with_appo(lab, games, model):
    settings = (*TINY, *games, f"model={model}", f"connect={lab.hosted_broker()}")
    settings += ("min_peers=2", "virtual_batch_size=4", "virtual_batch_exact=true")
    settings += ("audit=true", "peer_timeout=30")
    version = 0
    for mode, steps in (("true", 48), ("false", 128)):
        stage = (f"behavioural_clone={mode}", f"total_steps={steps}")
        peers = [lab.peer(f"{name}-{mode}", *settings, *stage, config="nethack") for name in "ab"]
        for peer in peers:
            peer.wait(timeout=300)
        assert_agreement(*peers, at_least=2)
        first, *_, last = peers[0].rows()
        assert first["model_version"] == version + 1
        assert last["global/supervised_action_loss"] > 0
        assert (last["global/policy_loss"] is None) == (mode == "true")
        # The games all open with one strategy, so a single update can bring this loss to 0.
        assert (last["global/supervised_strategy_loss"] is not None) == ("Hierarchical" in model)
        assert version or bool(first["global/supervised_strategy_loss"]) == (
            "Hierarchical" in model
        )
        version = read_checkpoint(lab.checkpoint)["learner_state"]["model_version"]
    for path in lab.savedir.glob("*.tar"):
        path.unlink()  # gigabytes, over all the models


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_cloning_beats_the_majority_action_on_a_held_out_game(solo, games):
    settings = ("behavioural_clone=true", "ttyrec_batch_size=32", "ttyrec_unroll_length=8")
    settings += (
        "adam_learning_rate=1e-3",
        "total_steps=80000",
        "holdout_interval=4",
        "log_interval=1e-6",
    )
    rows = solo.train(*TINY, *games, *settings, config="nethack")
    rows = [row for row in rows if row.get("global/heldout_action_accuracy") is not None][-20:]
    ours, majority = (
        statistics.fmean(row[f"global/heldout_action_{name}"] for row in rows)
        for name in ("accuracy", "majority")
    )
    print(ours, majority)
    assert ours > majority + 0.15
