"""Settings of the generic models."""

from dataclasses import dataclass

from elasticrl.errors import require_between, require_positive
from elasticrl.settings import ARCHITECTURE, setting

AUTO_VERSION = 3


@dataclass
class ModelConfig:
    default_role = ARCHITECTURE

    #: A registered name, `auto` (chosen from the spaces) or `package.module:Class`. NetHack's
    #: tasks default to `CDGPT5`.
    model: str = "auto"
    #: How `auto` reads observations and scales actions. A checkpoint brings its own.
    auto_version: int = AUTO_VERSION
    #: Start from this checkpoint's model, as that checkpoint's settings build it. The optimizer
    #: and the counters start afresh. A `checkpoint.tar` in `savedir` takes precedence.
    warmstart_from_path: str | None = setting(None, path=True)

    def check(self) -> None:
        require_between(self, 1, AUTO_VERSION, "auto_version")


@dataclass
class LstmConfig:
    default_role = ARCHITECTURE

    #: Give the model an LSTM.
    use_lstm: bool = False


@dataclass
class LayersConfig:
    default_role = ARCHITECTURE

    #: Width of the hidden layers.
    hidden_size: int = 64
    #: Number of those layers. They read everything but images.
    hidden_layers: int = 2

    def check(self) -> None:
        require_positive(self, "hidden_size", "hidden_layers")


@dataclass
class AutoConfig(LstmConfig, LayersConfig, ModelConfig):
    default_role = ARCHITECTURE

    #: Give the baseline its own encoder, so that its large errors do not disturb the policy.
    separate_baseline: bool = False
    #: Scale vectors by the group's running mean and deviation, and take the background off large
    #: images. Vectors that are not float32, or have wide bounds, are scaled anyway.
    normalize_observations: bool = False
    #: Measure continuous actions from the middle of their bounds, in halves of their range, and
    #: let their deviation learn faster. False leaves the outputs as they are, as CleanRL does.
    scale_actions: bool = True
    #: The standard deviation that continuous actions start with, in that measure.
    initial_deviation: float = 0.5

    def check(self) -> None:
        require_positive(self, "initial_deviation")
