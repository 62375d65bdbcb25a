"""What the CPU and CUDA kernels share: contiguous inputs, fresh outputs, one argument order."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from elasticrl.kernels.twin import Clipping, Steps


class Kernel(ABC):
    """Native V-trace for one device, outside autograd. Shapes must have passed `checks`."""

    description: str

    def forward(
        self, behavior: Tensor, target: Tensor, actions: Tensor, steps: Steps, clipping: Clipping
    ) -> tuple[Tensor, ...]:
        """The results of `twin.fused`, then the [3, T, B] summary that `backward` needs."""
        floats = [x.float().contiguous() for x in steps]
        outputs = [torch.empty_like(floats[0]) for _ in range(6)]
        outputs.append(floats[0].new_empty(3, *actions.shape))
        if actions.numel():
            policies = [self._readable(behavior), self._readable(target)]
            tensors = [*policies, actions.long().contiguous(), *floats, *outputs]
            self._forward(tensors, target.shape, clipping)
        return tuple(outputs)

    def backward(
        self,
        logits: Tensor,
        actions: Tensor,
        summary: Tensor,
        grad_log_probs: Tensor,
        grad_entropy: Tensor,
    ) -> Tensor:
        """The gradient of the target logits."""
        readable = self._readable(logits)
        grad_logits = torch.empty_like(readable)
        if actions.numel():
            floats = [_in_memory(x) for x in (summary, grad_log_probs, grad_entropy)]
            tensors = [readable, actions.long().contiguous(), *floats, grad_logits]
            self._backward(tensors, logits.shape)
        return grad_logits if readable.dtype == logits.dtype else grad_logits.to(logits.dtype)

    def targets(self, log_rhos: Tensor, steps: Steps, clipping: Clipping) -> tuple[Tensor, Tensor]:
        """The results of `twin.targets`."""
        floats = [x.float().contiguous() for x in (log_rhos, *steps)]
        vs, advantages = torch.empty_like(floats[0]), torch.empty_like(floats[0])
        if log_rhos.numel():
            self._targets([*floats, vs, advantages], log_rhos.shape, clipping)
        return vs, advantages

    @abstractmethod
    def _readable(self, logits: Tensor) -> Tensor:
        """The logits, contiguous and in a dtype that this kernel reads."""

    @abstractmethod
    def _forward(self, tensors: list[Tensor], shape: torch.Size, clipping: Clipping) -> None: ...

    @abstractmethod
    def _backward(self, tensors: list[Tensor], shape: torch.Size) -> None: ...

    @abstractmethod
    def _targets(self, tensors: list[Tensor], shape: torch.Size, clipping: Clipping) -> None: ...


def _in_memory(x: Tensor) -> Tensor:
    """Autograd's zeros, such as the gradient of `sgn`, have a shape and no memory."""
    if x._is_zerotensor():
        return torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    return x.float().contiguous()
