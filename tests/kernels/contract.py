"""What every kernel must do. Free of pytest, since tools/gpu_check.py runs it on a bare machine."""

import math
from dataclasses import dataclass, replace

import torch

from elasticrl.kernels import twin

DISTINCT = twin.Clipping(rho=1.7, pg_rho=1.3, c=0.9, lambda_=0.8)
UNCLIPPED = twin.Clipping(math.inf, math.inf, math.inf, 1.0)


@dataclass
class Batch:
    behavior: torch.Tensor
    target: torch.Tensor
    actions: torch.Tensor
    discounts: torch.Tensor
    rewards: torch.Tensor
    values: torch.Tensor
    bootstrap_value: torch.Tensor
    grad_log_probs: torch.Tensor
    grad_entropy: torch.Tensor

    @property
    def steps(self):
        return (self.discounts, self.rewards, self.values, self.bootstrap_value)

    @property
    def inputs(self):
        return (self.behavior, self.target, self.actions, *self.steps)

    @property
    def grads(self):
        return (self.grad_log_probs, self.grad_entropy)

    def map(self, function):
        return Batch(*map(function, vars(self).values()))


def random_batch(length, width, num_actions, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shape = (length, width)

    def normal(*size):
        return torch.randn(size, generator=generator)

    behavior = 2 * normal(*shape, num_actions)
    return Batch(
        behavior=behavior,
        target=behavior + 0.5 * normal(*shape, num_actions),
        actions=torch.randint(num_actions, shape, generator=generator),
        discounts=0.97 * (normal(*shape) < 1.5),
        rewards=normal(*shape),
        values=normal(*shape),
        bootstrap_value=normal(width),
        grad_log_probs=normal(*shape),
        grad_entropy=normal(*shape),
    )


def mask_untaken(batch, share, seed=0):
    drawn = torch.rand(batch.target.shape, generator=torch.Generator().manual_seed(seed))
    masked = (drawn < share).scatter(-1, batch.actions[..., None], False)
    batch.behavior[masked] = batch.target[masked] = -math.inf
    return masked


def strided(tensor):
    """The same values, with the axes' order reversed in memory and a gap after each element."""
    axes = tuple(reversed(range(tensor.ndim)))
    return torch.stack([tensor.permute(axes)] * 2, dim=-1)[..., 0].permute(axes)


def oracle(batch, clipping):
    """The twin in float64, with autograd's gradient last."""
    exact = batch.map(lambda x: x.double() if x.is_floating_point() else x)
    target = exact.target.requires_grad_()
    outputs = twin.fused(exact.behavior, target, exact.actions, exact.steps, clipping)
    return *(x.detach() for x in outputs), *torch.autograd.grad(outputs[4:], target, exact.grads)


def run(kernel, batch, clipping):
    *outputs, summary = kernel.forward(*batch.inputs[:3], batch.steps, clipping)
    return *outputs, kernel.backward(batch.target, batch.actions, summary, *batch.grads)


def assert_agree(results, expected, tolerance=2e-5):
    for i, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        torch.testing.assert_close(
            result.cpu().double(),
            wanted.cpu().double(),
            rtol=max(tolerance, 0.51 * torch.finfo(result.dtype).eps),  # rounding to nearest
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, i=i: f"Result {i}: {text}",
        )


class KernelContract:
    """Subclasses set `kernel`."""

    device = "cpu"

    def check(self, batch, clipping=DISTINCT, tolerance=2e-5, layout=lambda x: x):
        results = run(self.kernel, batch.map(lambda x: layout(x.to(self.device))), clipping)
        assert [x.dtype for x in results] == [torch.float32] * 6 + [batch.target.dtype]
        assert_agree(results, oracle(batch, clipping), tolerance)
        return [x.cpu() for x in results]

    def test_sizes_around_warps_vectors_and_tiles(self):
        for shape in [(1, 1, 1), (131, 9, 2), (64, 8, 3), (5, 17, 18), (2, 3, 32), (3, 9, 33)]:
            self.check(random_batch(*shape))
        for shape in [(5, 7, 121), (1, 2, 1031), (3, 6, 15), (2, 33, 7)]:
            self.check(random_batch(*shape), twin.Clipping())

    def test_empty_batches(self):
        for shape in [(0, 3, 4), (3, 0, 4)]:
            self.check(random_batch(*shape))

    def test_without_clipping(self):
        self.check(random_batch(4, 5, 6), UNCLIPPED)

    def test_from_log_ratios(self):
        batch = random_batch(131, 19, 1)
        log_rhos = batch.grad_entropy
        log_rhos[5, :6] = torch.tensor([-math.inf, -200, -87.5, 88, 200, math.inf])
        expected = twin.targets(log_rhos.double(), twin.cast(batch.steps, torch.float64), DISTINCT)
        batch = batch.map(lambda x: strided(x.to(self.device)))
        assert_agree(self.kernel.targets(batch.grad_entropy, batch.steps, DISTINCT), expected)

    def test_half_precision_logits_have_float32_sums(self):
        batch = random_batch(3, 3, 77)
        mask_untaken(batch, 0.2)
        f32, bf16, f16 = torch.float32, torch.bfloat16, torch.float16
        for first, second in [(bf16, bf16), (f16, f16), (f32, bf16), (f16, f32)]:
            behavior, target = batch.behavior.to(first), batch.target.to(second)
            self.check(replace(batch, behavior=behavior, target=target))

    def test_other_dtypes_are_converted(self):
        batch = random_batch(3, 4, 5)
        self.check(replace(batch, actions=batch.actions.byte(), values=batch.values.bfloat16()))

    def test_strided_and_expanded_inputs(self):
        batch = random_batch(4, 5, 6)
        self.check(batch, layout=strided)
        self.check(replace(batch, grad_entropy=torch.tensor(0.5).expand(4, 5)))

    def test_masked_actions_get_no_gradient(self):
        for num_actions in (5, 41):
            batch = random_batch(3, 7, num_actions)
            masked = mask_untaken(batch, 0.7)
            results = self.check(batch)
            assert all(x.isfinite().all() for x in results)
            assert not results[-1][masked].any()

    def test_extreme_ratios(self):
        batch = random_batch(3, 6, 4)
        batch.actions[:] = 0
        batch.target[1, :3, 0] = torch.tensor([-math.inf, -1e30, -300])
        batch.behavior[1, 3:, 0] = torch.tensor([-math.inf, -1e30, -300])
        vs, advantages, *_, gradient = self.check(batch)
        assert all(x.isfinite().all() for x in (vs, advantages, gradient))

    def test_large_logits_keep_their_precision(self):
        batch = random_batch(3, 4, 19)
        self.check(replace(batch, behavior=batch.behavior - 1e6, target=batch.target + 1e6))

    def test_nan_reaches_the_results_of_its_own_unroll_only(self):
        batch = random_batch(3, 11, 19)
        batch.actions[:] = 3
        batch.behavior[1, 0, 0] = batch.behavior[1, 1, 18] = math.nan
        batch.target[1, 2, 0] = batch.target[1, 3, 18] = math.nan
        batch.discounts[1, 4] = batch.rewards[1, 5] = batch.values[1, 6] = math.nan
        batch.bootstrap_value[7] = math.nan
        batch.target[1, 8, 0] = math.inf
        batch.target[1, 9] = -math.inf
        vs, advantages, *_, gradient = self.check(batch)
        for result in (vs, advantages):
            assert result[:2, :10].isnan().all()
            assert result[:, 10].isfinite().all()
        assert gradient[1, 2:4].isnan().all()
