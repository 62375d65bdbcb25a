"""Every key, as the union of the components' own dataclasses."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from elasticrl.algorithms.config import PpoConfig
from elasticrl.cluster.config import ClusterConfig
from elasticrl.control.config import ControlConfig, DrqConfig, DrqModelConfig, TaskListConfig
from elasticrl.envs.config import EnvConfig
from elasticrl.errors import UserError, suggestion
from elasticrl.models.config import WarmStartConfig
from elasticrl.nethack.cloning.config import CloningConfig
from elasticrl.nethack.config import NetHackConfig
from elasticrl.nethack.dataset.config import DatasetConfig
from elasticrl.reporting.config import ReportingConfig
from elasticrl.training.config import CheckpointConfig, PeerConfig

ALGORITHMS = ("appo", "impala", "ppo", "drq")
NETHACK_ARCHITECTURE = (
    "crop_dim",
    "pixel_size",
    "legacy_reverse_video",
    "use_prev_action",
    "cdgpt5_xxl_decoder",
    "cdgpt5_xxl_policy",
    "num_transformer_layers",
    "num_attention_heads",
    "high_level_model",
    "low_level_model",
)


@dataclass
class UnusedConfig:
    """Keys of hihack's config that do nothing in its own trainer, and nothing here either."""

    #: A label for the logged config.
    exp_point: str = "point-A"
    #: A label for the logged config.
    exp_set: str = "experiment-set"
    #: Not used.
    dataset_reset: int = 0
    #: Not used: see `rms_reward_norm`.
    normalize_reward: bool = False
    #: Not used: the optimizer is Adam.
    rms_alpha: float = 0.99
    #: Not used.
    rms_epsilon: float = 1e-6
    #: Not used.
    rms_momentum: float = 0.0
    #: Not used: a hard Gumbel-softmax draw is the same at any temperature.
    gumbel_softmax_tau: float = 1.0

    def check(self) -> None:
        """Any value will do."""


@dataclass
class Config(
    UnusedConfig,
    DatasetConfig,
    CloningConfig,
    NetHackConfig,
    WarmStartConfig,
    TaskListConfig,
    ControlConfig,
    PpoConfig,
    CheckpointConfig,
    PeerConfig,
    ClusterConfig,
    ReportingConfig,
):
    env: EnvConfig = field(default_factory=EnvConfig)

    def check(self) -> None:
        for component in Config.__bases__:
            component.check(self)  # type: ignore[attr-defined]
        self.env.check()
        if self.algorithm not in ALGORITHMS and ":" not in self.algorithm:
            raise UserError(
                f"algorithm must be one of {', '.join(ALGORITHMS)}, not '{self.algorithm}'."
                + suggestion(self.algorithm, ALGORITHMS)
            )
        if self.algorithm == "ppo" and self.num_envs % self.batch_size:
            raise UserError(
                f"PPO cuts its {self.num_envs} unrolls (actor_batch_size x num_actor_batches) into "
                f"minibatches of batch_size, so {self.batch_size} does not fit. Use a divisor."
            )
        if self.algorithm == "drq" and self.supervised_loss:
            raise UserError("algorithm=drq does not learn from recordings: set supervised_loss=0.")
        if self.model == "Symbolic" and not self.compact_observations:
            raise UserError("model=Symbolic needs its observations: set compact_observations=true.")
        if self.supervised_loss and self.repaired_actions:
            raise UserError("Recorded games hold keys, not commands: set repaired_actions=false.")
        if not self.rotate_tasks and len(self.tasks or ()) > self.num_envs:
            raise UserError(
                f"{self.num_envs} environments cannot each keep to one task and play them all. "
                "Raise actor_batch_size, or set rotate_tasks=true."
            )
        if self.swarm_states > self.num_envs:
            raise UserError(f"swarm_states cannot be above the {self.num_envs} environments.")
        if self.behavioural_clone and self.use_kickstarting:
            raise UserError("Kickstarting needs reinforcement learning: unset behavioural_clone.")
        if self.swarm_states and self.env.vectorized:
            raise UserError("Swarming moves single environments: set env.vectorized=false.")
        if self.virtual_batch_exact and self.virtual_batch_size % self.batch_size:
            raise UserError(
                f"With virtual_batch_exact, virtual_batch_size ({self.virtual_batch_size}) must be "
                f"a multiple of batch_size ({self.batch_size})."
            )
        if isinstance(self.num_actor_cpus, int) and self.num_actor_cpus > self.actor_batch_size:
            raise UserError(
                f"num_actor_cpus ({self.num_actor_cpus}) is more than the {self.actor_batch_size} "
                "environments that they would share. Lower it, or raise actor_batch_size."
            )

    def to_flags(self) -> dict[str, Any]:
        """Plain data, as a checkpoint stores it."""
        return dataclasses.asdict(self)

    def paths(self) -> dict[str, str]:
        """The settings that name a file or a folder, where they are set."""
        named = {key: value for key, value in vars(self).items() if "path" in key and value}
        return {"savedir": self.savedir, "localdir": self.localdir, **named}

    def update_settings(self) -> dict[str, Any]:
        """What shapes an update, and so must be the same on every peer of a group."""
        shared = (PpoConfig, DrqConfig, DrqModelConfig, NetHackConfig, CloningConfig)
        keys = {each.name for component in shared for each in dataclasses.fields(component)}
        keys -= {key for key in keys if "path" in key} | {"micro_batch_size", "plain_model"}
        keys |= {"virtual_batch_size", "virtual_batch_exact", "max_gradient_lag"}
        keys -= {"cloning_env_steps", "holdout_interval"}
        if self.supervised_loss:
            keys |= {"ttyrec_batch_size", "ttyrec_unroll_length", "dataset_holdout"}
        if not (self.virtual_batch_exact or self.supervised_loss):
            keys.remove("batch_size")  # gradients are weighted, so peers may differ in size
        settings = {key: getattr(self, key) for key in sorted(keys)}
        settings |= {f"env.kwargs.{key}": repr(value) for key, value in self.env.kwargs.items()}
        return settings | {
            "env.name": self.env.name,
            "env.max_episode_steps": self.env.max_episode_steps,
        }

    def architecture(self) -> dict[str, Any]:
        """What builds the model: the settings that a warm start takes from its checkpoint."""
        keys = [each.name for each in dataclasses.fields(DrqModelConfig)]
        return {key: getattr(self, key) for key in (*keys, *NETHACK_ARCHITECTURE)}

    def unused_keys_set(self) -> list[str]:
        """Those that were given another value, as if they did something."""
        fields = dataclasses.fields(UnusedConfig)
        changed = (each.name for each in fields if getattr(self, each.name) != each.default)
        return [name for name in changed if not name.startswith("exp_")]
