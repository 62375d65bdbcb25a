"""Sample Factory's APPO on a job."""

import multiprocessing
import zlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import torch
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.algo.utils.misc import EPISODIC
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.actor_critic import default_make_actor_critic_func
from sample_factory.model.encoder import Encoder
from sample_factory.train import make_runner

import elasticrl

from .games import make_games
from .job import METRICS, Job
from .progress import Recorder

PARAMETERS = Path("parameters.txt")


def _forward_attribute(wrapper: gym.Wrapper, name: str) -> object:
    if name.startswith("_") or name == "env":
        raise AttributeError(name)
    return getattr(wrapper.env, name)


# Its wrappers count on this, which Gymnasium did before 1.0. Each of its processes needs it.
gym.Wrapper.__getattr__ = _forward_attribute


class Games(gym.Env):
    """A batch of environments, as one environment with many agents."""

    is_multiagent = True

    def __init__(self, job: Job, name: str, cfg, placement: dict | None, *_: object) -> None:
        self.num_agents = job.envs // max(job.workers, 1)
        # Without a placement, it is built only for its spaces.
        self._games = make_games(job, self.num_agents if placement else 1)
        self.observation_space = self._games.observation_space
        self.action_space = self._games.action_space

    def reset(self, **_: object) -> tuple:
        return self._games.reset(), {}

    def step(self, actions) -> tuple:
        return *self._games.step(actions), {}


class NetHackEncoder(Encoder):
    """Plain CDGPT5 up to its core. The LSTM and the heads are Sample Factory's own."""

    def __init__(self, job: Job, cfg, observations: gym.spaces.Dict) -> None:
        from elasticrl.models.fast.paths import PlainPath
        from elasticrl.nethack.models.base import EncodingModel

        super().__init__(cfg)
        self.model = EncodingModel(observations, *_actions_and_config(job, observations))
        self._path = PlainPath()

    def forward(self, observations: dict) -> torch.Tensor:
        return self.model.features(_as_frames(observations), self._path)[0]

    def get_out_size(self) -> int:
        return self.model.feature_width

    def type_for_input_tensor(self, name: str) -> torch.dtype:
        return torch.int8 if name == "tty_colors" else torch.uint8


class SymbolicEncoder(Encoder):
    """All of the plain Symbolic model. Its features are the masked logits, and the baseline."""

    def __init__(self, job: Job, cfg, observations: gym.spaces.Dict) -> None:
        from elasticrl.nethack.compact.layout import compact_spaces
        from elasticrl.nethack.models.symbolic import Symbolic

        super().__init__(cfg)
        self.model = Symbolic(compact_spaces(), *_actions_and_config(job, observations))

    def forward(self, observations: dict) -> torch.Tensor:
        inputs = _as_frames(observations)
        outputs, _ = self.model(inputs | {"prev_action": inputs["prev_action"][..., 0]}, ())
        logits = outputs["policy_logits"][0].masked_fill(observations["action_mask"] == 0, -1e4)
        return torch.cat([logits, outputs["baseline"].t()], 1)

    def get_out_size(self) -> int:
        return self.model.policy.out_features + 1

    def type_for_input_tensor(self, name: str) -> torch.dtype:
        return torch.int16


class Columns(torch.nn.Module):
    def __init__(self, columns: slice) -> None:
        super().__init__()
        self._columns = columns

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features[:, self._columns]


def _actions_and_config(job: Job, observations: gym.spaces.Dict) -> tuple:
    config = SimpleNamespace(**job.flags | {"plain_model": True})
    config.env = SimpleNamespace(**config.env)
    return gym.spaces.Discrete(int(observations["prev_action"].high[0])), config


def _as_frames(observations: dict) -> dict:
    inputs = {key: value[None] for key, value in observations.items()}
    return inputs | {"done": inputs["prev_action"][..., 0]}  # only its shape is read


def make_model(job: Job, *arguments: object) -> torch.nn.Module:
    model = default_make_actor_critic_func(*arguments)
    if job.is_symbolic:
        model.action_parameterization.distribution_linear = Columns(slice(-1))
        model.critic_linear = Columns(slice(-1, None))
        trained = elasticrl.load_model(job.flags["warmstart_from_path"])
        model.encoder.model.load_state_dict(trained.state_dict())
    if job.channels_last:
        model.to(memory_format=torch.channels_last)
    if not multiprocessing.current_process().name.startswith("inference"):
        torch.set_num_threads(job.threads)  # it has no setting for this, and would use one
        PARAMETERS.write_text(str(sum(each.numel() for each in model.parameters())))
    return model


class Progress(AlgoObserver):
    def __init__(self, steps_each: int) -> None:
        self._steps_each = steps_each
        self._returns: list[float] = []
        self._recorder: Recorder | None = None

    def on_episodes(self, runner, message: dict, policy: int) -> None:
        self._returns += message[EPISODIC]["reward"].tolist()

    def on_training_step(self, runner, iteration: int) -> None:
        self._recorder = self._recorder or Recorder(Path(METRICS), int(PARAMETERS.read_text()))
        self._recorder.record(iteration * self._steps_each, self._returns)


def env_name(job: Job) -> str:
    """It caches an environment's spaces and size under this name."""
    identity = repr(
        (job.env, job.flags.get("env"), job.is_symbolic, job.envs // max(job.workers, 1))
    )
    return f"games-{zlib.crc32(identity.encode())}"


def settings(job: Job) -> dict:
    chosen = {
        "env": env_name(job),
        "use_env_info_cache": True,  # saves a process's start-up, from the second run on
        "device": "cpu",
        "with_wandb": False,
        "serial_mode": not job.workers,
        "async_rl": bool(job.workers),
        "batched_sampling": True,
        "num_workers": max(job.workers, 1),
        "num_envs_per_worker": 1,
        "worker_num_splits": 1,
        "set_workers_cpu_affinity": False,
        "decorrelate_envs_on_one_worker": False,
        "rollout": job.unroll,
        "batch_size": job.batch,
        "num_batches_per_epoch": job.cycle // job.batch,
        "num_epochs": job.epochs,
        "learning_rate": job.learning_rate,
        "gamma": job.discount,
        "gae_lambda": job.gae_lambda,
        "ppo_clip_ratio": job.clip,
        "exploration_loss_coeff": job.entropy,
        "value_bootstrap": True,
        "normalize_input": job.own_normaliser,
        "actor_critic_share_weights": not job.separate_baseline,
        "use_rnn": job.is_nethack and not job.is_symbolic,
        "train_for_env_steps": job.annealed_over,
        "save_best_after": 10**10,
    }
    if job.gradient_limit:
        chosen["max_grad_norm"] = job.gradient_limit
    if job.is_nethack:
        # Orthogonal weights take it seconds to draw, and change nothing that is measured.
        return chosen | {"rnn_type": "lstm", "policy_initialization": "torch_default"}
    if job.is_atari:
        nature = {"encoder_conv_architecture": "convnet_atari", "nonlinearity": "relu"}
        return chosen | nature | {"obs_scale": job.pixel_scale, "obs_subtract_mean": job.pixel_mean}
    return chosen | {"nonlinearity": "tanh"}


def main(job: Job) -> None:
    register_env(env_name(job), partial(Games, job))
    global_model_factory().register_actor_critic_factory(partial(make_model, job))
    if job.is_nethack:
        encoder = SymbolicEncoder if job.is_symbolic else NetHackEncoder
        global_model_factory().register_encoder_factory(partial(encoder, job))
    words = [f"--{key}={value}" for key, value in settings(job).items()]
    words += ["--encoder_mlp_layers", *map(str, job.hidden)]
    parser, _ = parse_sf_args(words)
    cfg = parse_full_cfg(parser, words)
    cfg.lr_schedule = "linear_decay"  # which its learner has, and its parser does not offer
    _, runner = make_runner(cfg)
    progress = Progress(job.cycle)
    runner.register_observer(progress)
    runner.register_episodic_stats_handler(progress.on_episodes)
    raise SystemExit(runner.init() or runner.run())


if __name__ == "__main__":
    main(Job.from_command_line())
