import numpy as np
import pytest
import torch

from elasticrl.stats import Statistics
from tests.training.test_experience import acting

PPO = ("algorithm=ppo", "rms_reward_norm=false", "reward_clip=null", "discounting=0.9")


def collect(actor, algorithm):
    while algorithm.wants_experience():
        actor.step(0)


def committed(kl):
    statistics = Statistics()
    statistics.record("approx_kl", kl)
    return statistics


@pytest.mark.parametrize("name", ["tests.toys:Counter-v0", "Pendulum-v1"])
@pytest.mark.parametrize("micro_batch_size", ["null", 4])
def test_the_loss_and_its_gradient_match_stable_baselines3(name, micro_batch_size):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.logger import Logger

    # Stable-Baselines3 weighs the whole squared error, and we weigh half of it.
    settings = (f"env.name={name}", "batch_size=6", "baseline_cost=1", "entropy_cost=0.02")
    sizes = ("hidden_size=64", "separate_baseline=true", "unroll_length=8")
    settings += ("auto_version=1",)  # which, like theirs, does not scale actions
    with acting(*PPO, *settings, *sizes, f"micro_batch_size={micro_batch_size}") as (
        actor,
        replica,
    ):
        algorithm, model = replica.algorithm, replica.runner.model
        collect(actor, algorithm)
        rollout = algorithm._queue._cutter.batches[0].frames
        theirs = sb3.PPO(
            "MlpPolicy",
            sb3.common.env_util.make_vec_env(
                name, 6, env_kwargs={"render_mode": None} if name[0] == "P" else {}
            ),
            n_steps=8,
            batch_size=48,
            n_epochs=1,
            gamma=0.9,
            ent_coef=0.02,
            vf_coef=0.5,
            max_grad_norm=1e9,
            device="cpu",
        )
        policy = theirs.policy
        layers = [*policy.mlp_extractor.policy_net[::2], *policy.mlp_extractor.value_net[::2]]
        layers += [policy.action_net, policy.value_net]
        twins = [policy.log_std] if model.log_std is not None else []
        twins += [parameter for layer in layers for parameter in layer.parameters()]
        pairs = list(zip(model.parameters(), twins, strict=True))

        with torch.no_grad():
            for ours, twin in pairs:
                twin.copy_(ours)
            for t in range(8):
                seen, action = rollout["state"][t], rollout["action"][t]
                values, log_probs, _ = policy.evaluate_actions(seen, action)
                steps = (seen, action, rollout["reward"][t + 1], rollout["done"][t])
                theirs.rollout_buffer.add(*(each.numpy() for each in steps), values, log_probs)
            last = policy.predict_values(rollout["state"][8])
            theirs.rollout_buffer.compute_returns_and_advantage(last, rollout["done"][8].numpy())
            for ours, twin in pairs:  # move away from the actor, so that some ratios are clipped
                twin.copy_(ours.add_(0.15 * torch.randn_like(ours)))

        batch, measured = algorithm.next_batch(), Statistics()
        for loss in algorithm.losses(batch, 0):
            loss.value.backward()
            for key, samples in loss.measurements.items():
                measured.record_many(key, samples.detach())

    theirs.set_logger(Logger(None, []))
    theirs.train()
    logged = theirs.logger.name_to_value
    assert 0 < logged["train/clip_fraction"] < 1
    for key, their_key in [
        ("total_loss", "loss"),
        ("policy_loss", "policy_gradient_loss"),
        ("approx_kl", "approx_kl"),
        ("clipped_policy_fraction", "clip_fraction"),
        ("explained_variance", "explained_variance"),
    ]:
        assert measured.value(key) == pytest.approx(
            logged[f"train/{their_key}"], rel=1e-4, abs=1e-5
        )
    for ours, twin in pairs:
        torch.testing.assert_close(ours.grad, twin.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("use_lstm", [False, True])
def test_each_epoch_sees_each_step_once_and_steps_count_once(use_lstm):
    with acting(*PPO, "batch_size=2", "ppo_epochs=2", f"use_lstm={use_lstm}") as (actor, replica):
        algorithm, batches = replica.algorithm, []
        collect(actor, algorithm)
        while algorithm.has_batch():
            assert not algorithm.wants_experience()
            batches.append(algorithm.next_batch())
            for loss in algorithm.losses(batches[-1], 0):
                assert loss.measurements["approx_kl"].abs().max() < 1e-6  # memory is kept in step
    assert [batch.steps for batch in batches] == [24, 0, 0, 0, 0, 0]
    for epoch in (batches[:3], batches[3:]):
        ages = [(b.data.env_ids * 4 + b.data.frames["state"][..., 1]).ravel() for b in epoch]
        assert np.sort(np.concatenate(ages)).tolist() == list(range(24))


@pytest.mark.parametrize(("kl", "updates"), [(0.01, 6), (0.03, 1)])
def test_a_pass_ends_with_the_groups_updates_or_at_the_target_kl(kl, updates):
    with acting(*PPO, "batch_size=2", "ppo_epochs=2", "target_kl=0.02") as (actor, replica):
        algorithm = replica.algorithm
        collect(actor, algorithm)
        algorithm.next_batch()
        for _ in range(updates):  # made by other peers
            assert algorithm.has_batch()
            algorithm.apply(0, committed(kl))
        assert algorithm.wants_experience()


@pytest.mark.parametrize(
    ("settings", "shape", "count"),
    [
        (["unroll_length=2048"], (1, 64), 32),
        (["unroll_length=16", "ppo_rollout_steps=250"], (1, 64), 4),
        (["unroll_length=16", "ppo_rollout_steps=256", "use_lstm=true"], (16, 4), 4),
        (["unroll_length=128", "use_lstm=true"], (128, 1), 1),
    ],
)
def test_minibatches_and_rollouts_are_counted_in_steps(settings, shape, count):
    alone = ("actor_batch_size=1", "num_actor_batches=1", "ppo_minibatch_steps=64", "ppo_epochs=1")
    alone += ("~batch_size",)  # which `acting` gives
    with acting(*PPO, "env.name=tests.toys:Counter-v0", *alone, *settings) as (actor, replica):
        collect(actor, algorithm := replica.algorithm)
        batches = []
        while algorithm.has_batch():
            batches.append(algorithm.next_batch().data.frames)
    assert [each["done"].shape for each in batches] == [shape] * count
    ages = torch.cat([each["state"][..., 1].flatten() for each in batches])
    assert sorted(ages.tolist()) == list(range(len(ages)))


@pytest.mark.parametrize(("scaled", "deviation"), [("true", 1.6), ("false", 0.8)])
def test_the_initial_deviation_is_in_half_ranges_or_as_it_is(scaled, deviation):
    settings = ("env.name=Pendulum-v1", "initial_deviation=0.8", f"scale_actions={scaled}")
    with acting(*PPO, "batch_size=6", *settings) as (actor, replica):
        collect(actor, replica.algorithm)
        logits = replica.algorithm.next_batch().data.frames["policy_logits"]
    assert logits[..., 1].exp().unique().tolist() == pytest.approx([deviation])
