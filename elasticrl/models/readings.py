"""How `model=auto` reads each kind of observation."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space
from torch import nn

from elasticrl.envs.spaces.finding import NO_REAL_BOUND
from elasticrl.envs.spaces.text import Words
from elasticrl.errors import UserError
from elasticrl.models.encoders import (
    BagOfWords,
    Bounded,
    Grid,
    Numbers,
    Symbols,
    needs_float64,
    offset_and_scale,
)
from elasticrl.models.images import SmallCNN, sides
from elasticrl.models.nature import SMALLEST_SIDE, NatureCNN
from elasticrl.models.normalising import BackgroundNormaliser, ObservationNormaliser

MOST_SYMBOLS = 8192
MOST_STATES = 2**20
#: With two axes, it takes more to be a picture, and not a table or a terminal's 24 lines.
SMALLEST_PICTURE_SIDE, SMALLEST_GREY_PICTURE_SIDE = 10, 25
#: Numbers that are declared to stay within this need no scaling.
MODEST = 10
#: Unless their bounds are closer together than this.
NARROW = 0.01
#: Each entry with a running mean of its own costs every update some microseconds.
MOST_NORMALISED_UNASKED = 512


class Reading(NamedTuple):
    #: For the user. Two readings with the same words compute the same function.
    words: str
    build: Callable[[], nn.Module]


def reading_of(key: str, space: Space, normalise: bool, version: int) -> Reading:
    """`version` is the setting `auto_version`."""
    if isinstance(space, Words):
        return Reading("text, as hashed words", BagOfWords)
    if isinstance(space, Discrete) and (space.n <= MOST_STATES or version == 1):
        symbols = partial(Symbols, key, int(space.start), int(space.n), 1)
        return Reading(f"one of {space.n:,} symbols", symbols)
    if not isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete):
        raise UserError(f"model=auto cannot read the observation '{key}', which is a {space}.")
    box = _as_box(space)
    if version == 1:
        return _first_reading(key, space, box, normalise)
    side, axes = min(sides(box.shape)), len(box.shape)
    if is_image(box):
        return _image(key, box, normalise and version > 2)
    has_codes = _is_symbolic(box) and not isinstance(space, MultiBinary)
    is_grid = has_codes and _range(box)[1] > 2
    cells = partial(_symbols, key, box, Grid, "cells, each as a symbol and as a level")
    if side >= (SMALLEST_PICTURE_SIDE if axes > 2 else SMALLEST_GREY_PICTURE_SIDE):
        levels = cells() if is_grid else _all_alike(key, box)
        return Reading(
            f"a small image, {levels.words}", lambda: SmallCNN(box.shape, levels.build())
        )
    if has_codes and (axes == 2 or isinstance(space, MultiDiscrete)):
        return _symbols(key, box, Symbols, "symbols")
    return cells() if is_grid and axes > 2 else _numbers(key, box, normalise)


def is_image(space: Space) -> bool:
    """One that is large enough for `NatureCNN`."""
    return isinstance(space, Box) and min(sides(space.shape)) >= SMALLEST_SIDE


def _first_reading(key: str, space: Space, box: Box, normalise: bool) -> Reading:
    """What `auto_version` 1 does, and its checkpoints therefore need."""
    if isinstance(space, Box) and len(box.shape) <= 3 and min(sides(box.shape)) >= SMALLEST_SIDE:
        return _scaled_image(box, 1 / 255 if box.dtype == np.uint8 else 1.0)
    if isinstance(space, Box) and len(box.shape) == 2 and _is_symbolic(box):
        return _symbols(key, box, Symbols, "symbols")
    if normalise:
        return Reading(f"{_count(box)}, normalised", partial(ObservationNormaliser, key, box))
    return Reading(f"{_count(box)}, unscaled", partial(Numbers, box))


def _image(key: str, box: Box, normalise: bool) -> Reading:
    if normalise and _has_real_bounds(box) and not (np.ptp(box.low) or np.ptp(box.high)):
        return Reading(
            f"an image of {_size(box)}, less its background",
            lambda: NatureCNN(box.shape, 1.0, BackgroundNormaliser(key, box)),
        )
    if _has_real_bounds(box):
        offset, scale = offset_and_scale(box)
        if not offset.any() and scale.min() == scale.max():
            return _scaled_image(box, float(scale.max()))
    levels = _all_alike(key, box)
    return Reading(
        f"an image of {_size(box)}, {levels.words}",
        lambda: NatureCNN(box.shape, 1.0, levels.build()),
    )


def _scaled_image(box: Box, scale: float) -> Reading:
    words = f"an image of {_size(box)}, divided by {1 / scale:g}"
    return Reading(words, partial(NatureCNN, box.shape, scale))


def _symbols(key: str, box: Box, encoder: type[Symbols], kind: str) -> Reading:
    return Reading(
        f"{_size(box)} {kind}", partial(encoder, key, *_range(box), math.prod(box.shape))
    )


def _numbers(key: str, box: Box, normalise: bool) -> Reading:
    """Declared bounds are often loose, so a running mean is preferred to them."""
    bounds = np.abs(np.append(box.low, box.high).astype(float))
    is_modest = bounds.max(initial=0) <= MODEST
    is_vague = box.dtype == np.float32 and ((bounds <= MODEST) | (bounds > NO_REAL_BOUND)).all()
    spans = box.high.astype(float) / 2 - box.low / 2
    is_narrow = ((spans > 0) & (spans < NARROW / 2)).any()
    if not (normalise or is_narrow) and (is_modest or is_vague):
        return Reading(f"{_count(box)}, unscaled", partial(Numbers, box))
    if not normalise and math.prod(box.shape) > MOST_NORMALISED_UNASKED:
        levels = _all_alike(key, box)
        return levels._replace(words=f"{_count(box)}, {levels.words}")
    precise = needs_float64(box)
    return Reading(
        f"{_count(box)}, normalised{' in float64' * precise}",
        partial(ObservationNormaliser, key, box, precise=precise, unasked=not normalise),
    )


def _all_alike(key: str, box: Box) -> Reading:
    if _has_real_bounds(box):
        return Reading("scaled by the bounds", partial(Bounded, box))
    options = {"precise": needs_float64(box), "unasked": True, "pooled": True}
    return Reading("normalised as a whole", partial(ObservationNormaliser, key, box, **options))


def _as_box(space: Box | Discrete | MultiBinary | MultiDiscrete) -> Box:
    if isinstance(space, Box):
        return space
    if isinstance(space, MultiBinary):
        return Box(0, 1, space.shape, np.int8)
    first = np.asarray(space.start, np.int64)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return Box(first, np.asarray(first + np.int64(counts) - 1), dtype=np.int64)


def _has_real_bounds(box: Box) -> bool:
    return bool(np.abs(np.append(box.low, box.high).astype(float)).max() <= NO_REAL_BOUND)


def _is_symbolic(box: Box) -> bool:
    return np.issubdtype(box.dtype, np.integer) and _range(box)[1] <= MOST_SYMBOLS


def _range(box: Box) -> tuple[int, int]:
    """The first integer, and how many there are."""
    return int(box.low.min()), int(box.high.max()) - int(box.low.min()) + 1


def _size(box: Box) -> str:
    return " x ".join(map(str, box.shape)) or "1"


def _count(box: Box) -> str:
    count = math.prod(box.shape)
    return f"{count:,} number{'s' * (count != 1)}"
