"""DrQ-v2's losses (Yarats et al. 2021, arXiv 2107.09645), for training and for adaptation."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from elasticrl.algorithms.ring import Transitions
from elasticrl.control.augmentation import random_shift
from elasticrl.control.config import ControlConfig
from elasticrl.control.model import DrqModel
from elasticrl.control.networks import Features
from elasticrl.hardware import devices
from elasticrl.models.contract import Tensors


def drq_losses(
    model: DrqModel, batch: Transitions, config: ControlConfig, generator: torch.Generator
) -> Tensors:
    """Terms `[N]`, whose sum is `total_loss`. `generator` is on the CPU.

    The critics' loss reaches the encoder and the critics, and the actor's the actor alone. So one
    backward pass gives what the paper's two do, except that both see the same weights.
    """

    def upload(array: np.ndarray) -> Tensor:
        return devices.upload(array, model.noise.device)

    def encode(window: dict[str, np.ndarray]) -> Features:
        augment = partial(random_shift, most=config.image_shift, generator=generator)
        tensors = {key: upload(array) for key, array in window.items()}
        return model.encode(tensors, augment if config.image_shift else None)

    def try_action(features: Features) -> Tensor:
        mean = model.actor(features)
        noise = upload(torch.randn(mean.shape, generator=generator).numpy()) * model.noise
        action = mean + noise.clamp_(-config.noise_clip, config.noise_clip)
        # The gradient passes the bounds as if they were not there.
        return action + (action.clamp(-1, 1) - action).detach()

    with torch.no_grad():
        following = encode(batch.next_window)
        targets = model.target_critics
        value = targets(targets.trunk(following), try_action(following)).amin(-1)
        target = config.reward_scale * upload(batch.reward) + upload(batch.discount) * value

    features = encode(batch.window)
    summary = model.critics.trunk(features)
    values = model.critics(summary, model.unit_actions(upload(batch.action)))
    critic_loss = (values - target[:, None]).square().sum(-1)
    tried = model.critics(summary.detach(), try_action(features.detach()), frozen=True)
    policy_loss = -tried.amin(-1)
    return {
        "total_loss": critic_loss + policy_loss,
        "critic_loss": critic_loss,
        "policy_loss": policy_loss,
        "target_q": target,
    }
