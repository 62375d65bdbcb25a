"""Time V-trace, forward plus backward, against the plain torch that a user would write.

    python tools/bench_kernel.py [--device cuda] [--shape T B A] [--every-instruction-set]

The contenders take turns within each round, so that noise hits them alike; a ratio is the median
of the rounds' ratios. Bandwidth counts the bytes that the operation cannot avoid moving.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from elasticrl import vtrace
from elasticrl.kernels import cpu, twin
from elasticrl.kernels.base import Kernel
from elasticrl.kernels.choice import kernel_for

SHAPES = [(32, 128, 121), (80, 32, 18), (32, 64, 2)]
TURN_SECONDS = 0.01
BEYOND_CACHE_BYTES = 256 << 20

Work = Callable[[], object]


class Stopwatch:
    """Seconds a call, for several kinds of work in turn."""

    def __init__(self, device: torch.device, clock: Callable[[], float], rounds: int) -> None:
        self.device, self.clock, self.rounds = device, clock, rounds

    def interleave(self, works: dict[str, Work]) -> dict[str, list[float]]:
        calls = {name: int(TURN_SECONDS / self._time(work, 3)) + 1 for name, work in works.items()}
        rounds = [
            {name: self._time(work, calls[name]) for name, work in works.items()}
            for _ in range(self.rounds)
        ]
        return {name: [times[name] for times in rounds] for name in works}

    def _time(self, work: Work, calls: int) -> float:
        work()  # refills the caches after the previous contender
        start = self._now()
        for _ in range(calls):
            work()
        return (self._now() - start) / calls

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return self.clock()


def lean(
    behavior: torch.Tensor, target: torch.Tensor, actions: torch.Tensor, *steps: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The targets, advantages and log-probabilities, with no entropy and no checks."""
    discounts, rewards, values, bootstrap = steps
    log_probs = target.log_softmax(-1).gather(-1, actions[..., None]).squeeze(-1)
    with torch.no_grad():
        taken = behavior.log_softmax(-1).gather(-1, actions[..., None]).squeeze(-1)
        rhos = (log_probs - taken).exp().clamp(max=1)
        deltas = rhos * (rewards + discounts * torch.cat([values[1:], bootstrap[None]]) - values)
        traces, total, totals = discounts * rhos, torch.zeros_like(bootstrap), []
        for t in reversed(range(len(values))):
            total = deltas[t] + traces[t] * total
            totals.append(total)
        vs = values + torch.stack(totals[::-1])
        advantages = rhos * (rewards + discounts * torch.cat([vs[1:], bootstrap[None]]) - values)
    return vs, advantages, log_probs


def contenders(
    shape: tuple[int, int, int], device: torch.device, kernels: list[Kernel]
) -> dict[str, Work]:
    """Plain torch and the public calls, all through autograd, then each kernel on its own."""
    behavior = torch.randn(shape, device=device)
    target = (behavior + 0.1 * torch.randn_like(behavior)).requires_grad_()
    actions = torch.randint(shape[2], shape[:2], device=device)
    rewards, values, *grads = (torch.randn(shape[:2], device=device) for _ in range(4))
    steps = (0.99 * (torch.rand_like(values) > 0.02), rewards, values, torch.randn_like(values[0]))
    clipping = twin.Clipping()

    def differentiate(outputs: tuple[torch.Tensor, ...]) -> object:
        return torch.autograd.grad(outputs[4:], target, grads)

    def without_entropy(function: Callable) -> Work:
        return lambda: torch.autograd.grad(function(*inputs)[-1], target, grads[0])

    inputs = (behavior, target, actions, *steps)
    ours = vtrace.from_logits(*inputs)
    torch.testing.assert_close(lean(*inputs), (*ours[:2], ours[-1]), rtol=1e-3, atol=1e-3)

    def bare(kernel: Kernel) -> Work:
        return lambda: kernel.backward(
            target, actions, kernel.forward(behavior, target, actions, steps, clipping)[6], *grads
        )

    return {
        "lean plain torch": without_entropy(lean),
        "vtrace.from_logits": without_entropy(vtrace.from_logits),
        "twin": lambda: differentiate(twin.fused(behavior, target, actions, steps, clipping)),
        "vtrace.fused": lambda: differentiate(vtrace.fused(behavior, target, actions, *steps)),
        **{f"{kernel.description} alone": bare(kernel) for kernel in kernels},
    }


def bytes_moved(steps: int, batch: int, num_actions: int) -> int:
    """Logits are read three times and written once; a row has 2 int64s and 17 floats besides."""
    return steps * batch * (4 * 4 * num_actions + 2 * 8 + 17 * 4)


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def report(shape: tuple[int, int, int], kernels: list[Kernel], stopwatch: Stopwatch) -> None:
    works = contenders(shape, stopwatch.device, kernels)
    source = torch.ones(BEYOND_CACHE_BYTES // 8, device=stopwatch.device)
    copy = torch.empty_like(source)
    times = stopwatch.interleave({**works, "copy": lambda: copy.copy_(source)})
    bandwidth = BEYOND_CACHE_BYTES / statistics.median(times["copy"])

    print("T={} B={} A={}".format(*shape), f"(a large copy moves {bandwidth / 1e9:.1f} GB/s)")
    for name in works:
        share = median_ratio(times["copy"], times[name]) * bytes_moved(*shape) / BEYOND_CACHE_BYTES
        print(
            f"  {name:<36}{statistics.median(times[name]) * 1e6:9.0f} us"
            f"{median_ratio(times['lean plain torch'], times[name]):7.1f}x{share:7.0%} of bandwidth"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("T", "B", "A"))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--every-instruction-set", action="store_true", help="on the CPU")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; CPU only")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = torch.empty(0, device=args.device).device
    kernel = kernel_for(device)
    if kernel is None:
        parser.exit(1, f"There is no kernel to measure on {device}.\n")
    if device.type != "cpu" and (args.cpu_time or args.every_instruction_set):
        parser.error("--cpu-time and --every-instruction-set need --device cpu")
    kernels = list(cpu.available().values()) if args.every_instruction_set else [kernel]
    clock = time.thread_time if args.cpu_time else time.perf_counter

    print(f"{kernel.description}, torch {torch.__version__}, one thread, forward plus backward")
    for shape in args.shape or SHAPES:
        report(tuple(shape), kernels, Stopwatch(device, clock, args.rounds))


if __name__ == "__main__":
    main()
