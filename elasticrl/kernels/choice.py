"""Which kernel serves a device. The choice is made once, at first use."""

import functools
import logging
import math

import torch

from elasticrl.kernels import cpu, cuda, twin
from elasticrl.kernels.base import Kernel

logger = logging.getLogger(__name__)


@functools.cache
def kernel_for(device: torch.device) -> Kernel | None:
    """The kernel for a tensor's device, or None where the twin has to serve."""
    try:
        if device.type == "cpu":
            return next(iter(cpu.available().values()))
        if device.type == "cuda":
            kernel = cuda.CudaKernel(device.index)
            check_against_twin(kernel, device)
            return kernel
    except Exception as error:  # Compilers and drivers fail in too many ways to list.
        reason = f"{type(error).__name__}: {error}"
        if device.type == "cpu":
            reason += ". Reinstall elasticrl with a C++ compiler present."
        logger.warning("V-trace on %s uses plain torch, which is slower. %s", device, reason)
    return None


def check_against_twin(kernel: Kernel, device: torch.device) -> None:
    """Raise AssertionError unless all three entry points agree with the twin in every dtype."""
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        drawn = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return drawn.to(device, dtype)

    clipping = twin.Clipping(rho=1.5, pg_rho=1.2, c=1.1, lambda_=0.9)
    # Between them: several tiles and blocks, and rows both longer and shorter than a warp.
    for dtype, length, batch, num_actions in [
        (torch.float32, 67, 9, 3),
        (torch.bfloat16, 3, 2, 37),
        (torch.float16, 3, 2, 9),
    ]:
        shape = (length, batch)
        behavior, target = (4 * uniform(*shape, num_actions, dtype=dtype) for _ in range(2))
        target[..., -1] = -math.inf
        actions = (uniform(*shape) * (num_actions - 1)).long()
        steps = (uniform(*shape), uniform(*shape), uniform(*shape), uniform(batch))
        grads = (uniform(*shape), uniform(*shape))

        expected = twin.fused(behavior, target, actions, steps, clipping)
        *results, summary = kernel.forward(behavior, target, actions, steps, clipping)
        results += kernel.targets(expected[2], steps, clipping)
        results.append(kernel.backward(target, actions, summary, *grads))
        gradient = twin.logits_gradient(target, actions, *grads)
        for result, wanted in zip(results, [*expected, *expected[:2], gradient], strict=True):
            tolerance = max(1e-4, torch.finfo(wanted.dtype).eps)
            if not torch.allclose(result, wanted, rtol=tolerance, atol=tolerance):
                raise AssertionError(f"The kernel disagrees with plain torch on {dtype} logits.")
