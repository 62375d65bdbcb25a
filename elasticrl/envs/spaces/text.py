"""Text as numbers. Words are hashed, so that peers need no vocabulary to agree on."""

import functools
import re
import zlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Text

#: For a text whose space states no length.
MOST_WORDS = 64
LARGEST_HASH = 2**31 - 1


class Words(Box):
    """The space of a text's hashed words and punctuation marks, padded with 0."""

    @classmethod
    def of(cls, declared: Any) -> "Words":
        length = declared.max_length if isinstance(declared, Text) else MOST_WORDS
        return cls(0, LARGEST_HASH, (length,), np.int32)


@functools.lru_cache(maxsize=1024)
def hashed_words(text: str, length: int) -> np.ndarray:
    words = re.findall(r"\w+|\S", text)
    if len(words) > length:
        raise OverflowError(
            f"has {len(words)} words, and there is room for {length}. Declare it as "
            "gymnasium.spaces.Text, with the most characters that it can have"
        )
    hashes = [zlib.crc32(word.encode(errors="replace")) % LARGEST_HASH + 1 for word in words]
    return np.array(hashes + [0] * (length - len(words)), np.int32)
