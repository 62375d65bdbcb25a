"""Seeds the generators that environments draw from without being handed them."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def global_generators(seed: int | None) -> Iterator[None]:
    """Seeds `random` and `numpy.random`, which afterwards go on from where they were."""
    if seed is None:
        yield
        return
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
