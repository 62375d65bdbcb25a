"""Settings of the generic models."""

from dataclasses import dataclass

from elasticrl.errors import require_between, require_positive
from elasticrl.settings import ARCHITECTURE, setting

AUTO_VERSION = 3


@dataclass
class ModelConfig:
    default_role = ARCHITECTURE

    #: A registered name, `auto` (chosen from the spaces) or `package.module:Class`.
    model: str = "CDGPT5"
    #: Give a generic model an LSTM. Other models have their own memory, or none.
    use_lstm: bool = False
    #: Width of the `auto` model's hidden layers.
    hidden_size: int = 64
    #: Number of those layers. They read everything but images.
    hidden_layers: int = 2
    #: Give the baseline its own encoder, so that its large errors do not disturb the policy.
    separate_baseline: bool = False
    #: Scale the `auto` model's vectors by the group's running mean and deviation, and take the
    #: background off its large images. Vectors that are not float32, or have wide bounds, are
    #: scaled anyway.
    normalize_observations: bool = False
    #: How `auto` reads observations and scales actions. A checkpoint brings its own: 1 is the
    #: first release's way.
    auto_version: int = AUTO_VERSION
    #: Start from this checkpoint's model, as that checkpoint's settings build it. The optimizer
    #: and the counters start afresh. A `checkpoint.tar` in `savedir` takes precedence.
    warmstart_from_path: str | None = setting(None, path=True)

    def check(self) -> None:
        require_positive(self, "hidden_size", "hidden_layers")
        require_between(self, 1, AUTO_VERSION, "auto_version")
