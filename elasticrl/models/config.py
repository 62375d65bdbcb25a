"""Settings of the generic models."""

from dataclasses import dataclass

from elasticrl.errors import UserError, require_positive


@dataclass
class ModelConfig:
    #: A built-in name, `auto` (chosen from the spaces) or `package.module:Class`.
    model: str = "CDGPT5"
    #: Give a generic model an LSTM. NetHack's models have their own memory.
    use_lstm: bool = False
    #: Width of the `auto` model's hidden layers.
    hidden_size: int = 64
    #: Number of those layers. They read everything but images.
    hidden_layers: int = 2
    #: Give the baseline its own encoder, so that its large errors do not disturb the policy.
    separate_baseline: bool = False
    #: Scale the `auto` model's vector observations by the group's running mean and deviation.
    normalize_observations: bool = False

    def check(self) -> None:
        require_positive(self, "hidden_size", "hidden_layers")


@dataclass
class WarmStartConfig:
    """A `checkpoint.tar` in `savedir` takes precedence over all of these weights."""

    #: Start from this checkpoint's model, as that checkpoint's settings build it. The optimizer
    #: and the counters start afresh.
    warmstart_from_path: str | None = None
    #: Start a NetHack model's first encoders and its LSTM from `pt_lstm_hs_path`.
    pt_lstm_hs: bool = False
    #: The checkpoint for `pt_lstm_hs`.
    pt_lstm_hs_path: str | None = None
    #: False freezes those encoders and that LSTM.
    lstm_hs_grad_on: bool = True

    def check(self) -> None:
        if self.pt_lstm_hs and not self.pt_lstm_hs_path:
            raise UserError("pt_lstm_hs needs weights: set pt_lstm_hs_path=CHECKPOINT.")
