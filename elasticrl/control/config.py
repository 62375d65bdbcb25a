"""Settings of DrQ-v2, of its replay and of MQL."""

from dataclasses import dataclass, field

from elasticrl.algorithms.config import LearnerConfig
from elasticrl.errors import UserError, require_between, require_positive
from elasticrl.models.config import LayersConfig
from elasticrl.settings import ARCHITECTURE, LOCAL


@dataclass
class DrqModelConfig(LayersConfig):
    default_role = ARCHITECTURE

    #: How many of the latest images the encoder sees.
    frame_stack: int = 3
    #: Channels of each of the encoder's 3x3 convolutions.
    encoder_channels: int = 32
    #: The stride of each convolution, and so their number.
    encoder_strides: list[int] = field(default_factory=lambda: [2, 1, 1, 1])
    #: Width to which the actor and the critics each reduce the encoder's output.
    feature_dim: int = 50
    #: MQL: how many of the latest steps the context encoder reads. With 0 there is none.
    context_length: int = 0
    #: MQL: width of the context.
    context_size: int = 32

    def check(self) -> None:
        require_positive(self, "frame_stack", "encoder_channels", "feature_dim", "context_size")
        require_positive(self, "context_length", or_zero=True)
        strides = self.encoder_strides
        if not strides or not all(type(stride) is int and stride > 0 for stride in strides):
            raise UserError(
                f"encoder_strides must list whole numbers above 0, as in [2,1,1,1], not {strides}."
            )


@dataclass
class DrqConfig:
    #: Environment steps for each update, both counted over the whole group.
    steps_per_update: float = 2.0
    #: Steps that a peer's replay must hold before the peer learns from it.
    replay_warmup: int = 2000
    #: Rewards that are summed before the target bootstraps.
    nstep: int = 3
    #: The share of the way to the critics that the target critics move at each update.
    critic_target_tau: float = 0.01
    #: Deviation of the exploration noise at first. Actions span -1 to 1 in this unit.
    noise_start: float = 1.0
    #: Its deviation from `noise_steps` on.
    noise_end: float = 0.1
    #: The group's environment steps over which it falls, linearly.
    noise_steps: int = 100_000
    #: The noise on the actions that the losses try is clipped to plus or minus this.
    noise_clip: float = 0.3
    #: Images are shifted at random by up to this many pixels. 0 turns that off.
    image_shift: int = 4

    def check(self) -> None:
        require_positive(self, "steps_per_update", "replay_warmup", "nstep", "critic_target_tau")
        require_positive(self, "noise_start", "noise_end", "noise_steps")
        require_positive(self, "noise_clip", "image_shift", or_zero=True)
        require_between(self, 0, 1, "critic_target_tau")


@dataclass
class ReplayConfig:
    default_role = LOCAL

    #: The most frames that this peer's replay holds. The oldest go first.
    replay_capacity: int = 1_000_000
    #: The most GiB that they may take, in memory and again on disk. Fewer are held if need be.
    replay_memory: float = 8.0
    #: Seconds between writes of new frames to `savedir/replay`. Null keeps none on disk.
    replay_save_interval: float | None = 30.0

    def check(self) -> None:
        require_positive(self, "replay_capacity", "replay_memory", "replay_save_interval")


@dataclass
class ControlConfig(DrqConfig, ReplayConfig, DrqModelConfig, LearnerConfig):
    """All that DrQ-v2 reads."""

    def keys_not_read(self) -> list[tuple[str, str]]:
        return [("unroll_length", "algorithm=appo or algorithm=ppo")]


@dataclass
class AdaptationConfig:
    """The options of `elasticrl adapt`, whose --help explains them."""

    episodes: int = 10
    noise: float = 1.0  # a policy that is wrong for the task must be made to stray far
    eval_episodes: int = 10
    new_updates: int = 100
    old_updates: int = 100
    weight_clip: float = 1.5
    proximal_cost: float = 0.01

    def check(self) -> None:
        require_positive(self, "episodes", "noise", "eval_episodes", "weight_clip")
        require_positive(self, "new_updates", "old_updates", "proximal_cost", or_zero=True)
