"""Trains a task with no tuning, by elasticrl or by Stable-Baselines3, and prints each result.

python tools/compare_defaults.py elasticrl Hopper-v5 1e6 --seeds 1 2 3
python tools/compare_defaults.py sb3 Hopper-v5 1e6 --seeds 1
python tools/compare_defaults.py sb3 HalfCheetah-v5 2e5 --cleanrl
"""

import argparse
import json
import os
import statistics
import tempfile

import gymnasium
import torch

import elasticrl

EVALUATION_SEED, ROWS = 1000, 40


def cpu_seconds() -> float:
    """With those of the workers that have ended."""
    return sum(os.times()[:4])


def ours(args: argparse.Namespace, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        start = cpu_seconds()
        run = elasticrl.train(
            "ppo_mujoco" if args.cleanrl else None,
            env=args.task,
            total_steps=args.steps,
            seed=seed,
            savedir=folder,
            log_interval_steps=args.steps // ROWS,
        )
        seconds = cpu_seconds() - start
        curve = [
            (row["global/env_train_steps"], round(row["global/mean_episode_return"], 2))
            for row in run.metrics
            if "global/mean_episode_return" in row
        ]
    players = {"sampled": run.agent, "greedy": run.agent, "random": run.agent.at_random()}
    scores = {
        name: agent.evaluate(args.episodes, seed=EVALUATION_SEED, greedy=name == "greedy")
        for name, agent in players.items()
    }
    means = {name: statistics.fmean(returns) for name, returns in scores.items()}
    return means | {"cpu_seconds": seconds, "curve": curve}


def stable_baselines3(args: argparse.Namespace, seed: int) -> dict:
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)  # more would only add to its CPU time
    start = cpu_seconds()
    env, settings = DummyVecEnv([lambda: Monitor(gymnasium.make(args.task))]), {}
    if args.cleanrl:  # its other defaults are CleanRL's already. It does not halve squared errors
        env = VecNormalize(env)
        settings = {
            "learning_rate": lambda left: 3e-4 * left,
            "vf_coef": 0.25,
            "clip_range_vf": 0.2,
        }
    model = PPO("MlpPolicy", env, seed=seed, device="cpu", **settings).learn(args.steps)
    seconds = cpu_seconds() - start
    env.training = False
    env.seed(EVALUATION_SEED)
    means = {
        name: float(evaluate_policy(model, env, args.episodes, deterministic=name == "greedy")[0])
        for name in ("sampled", "greedy")
    }
    return means | {"cpu_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=["elasticrl", "sb3"])
    parser.add_argument("task")
    parser.add_argument("steps", type=lambda text: int(float(text)))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--episodes", type=int, default=100, help="in each evaluation")
    parser.add_argument("--cleanrl", action="store_true", help="with the settings of ppo_mujoco")
    args = parser.parse_args()
    for seed in args.seeds:
        result = (ours if args.trainer == "elasticrl" else stable_baselines3)(args, seed)
        print(json.dumps(vars(args) | {"seeds": seed} | result), flush=True)


if __name__ == "__main__":
    main()
