"""What `rms_reward_norm` divides rewards by, whatever their unit, and whenever that changes."""

import torch
from torch import Tensor

from elasticrl.stats import LARGEST_REWARD, Moments, Statistics

MEAN_SQUARE_RETURN = "mean_square_discounted_running_reward"
#: Of 1, or of the largest reward if that is less.
SMALLEST_SCALE = 1e-2
#: The statistics start afresh once this many steps' rewards and returns are this much smaller.
WINDOW_STEPS, SHRUNK = 8192, 0.1
#: And again if only the returns are this much smaller, while those from before are dying away.
STILL_SHRINKING = 0.5
_SQUARES, _LARGEST, _IS_SHRINKING = "_window/squares", "_window/largest", "_window/shrinking"


def scale_of(
    returns: Tensor, count: Tensor | int, largest: Tensor, statistics: Statistics, factor: float
) -> Tensor:
    """These `count` returns count too, or the run's first reward would meet a scale of zero.

    `largest` is the largest of their rewards, before the `factor` that `returns` include.
    """
    known = statistics[MEAN_SQUARE_RETURN]
    largest = largest.clamp(min=statistics[LARGEST_REWARD].mean) * abs(factor)
    # Squares may leave float32's range. Dividing by a power of two changes no digit.
    unit = largest.clamp(min=torch.finfo(torch.float32).tiny).log2().floor().exp2()
    earlier = (unit.double().square().reciprocal() * (known.n * known.mean)).float()
    mean_square = ((returns / unit).square().sum() + earlier) / (count + known.n)
    floor = SMALLEST_SCALE * torch.where(largest > 0, largest.clamp(max=1.0), 1.0)
    return torch.maximum(mean_square.sqrt() * unit, floor)


def squared(returns: Tensor) -> Tensor:
    """With float32's digits, and float64's range."""
    digits, exponents = returns.frexp()
    return digits.square().double() * (2.0 * exponents.double()).exp2()


def follow_a_fall(statistics: Statistics, committed: Statistics) -> None:
    """A running mean follows a rise at once, and would take millions of steps over a fall."""
    if not committed[MEAN_SQUARE_RETURN].n:
        return
    own, squares = statistics.moments, statistics[_SQUARES].merge(committed[MEAN_SQUARE_RETURN])
    largest = Moments(squares.n, max(statistics[_LARGEST].mean, committed[LARGEST_REWARD].mean))
    own[_SQUARES], own[_LARGEST] = squares, largest
    if squares.n < WINDOW_STEPS:
        return
    del own[_SQUARES], own[_LARGEST]
    share = SHRUNK * (largest.mean < SHRUNK * statistics[LARGEST_REWARD].mean)
    share = STILL_SHRINKING if own.pop(_IS_SHRINKING, None) else share
    if largest.mean and squares.mean < share**2 * statistics[MEAN_SQUARE_RETURN].mean:
        own |= {MEAN_SQUARE_RETURN: squares, LARGEST_REWARD: largest, _IS_SHRINKING: Moments(1)}
