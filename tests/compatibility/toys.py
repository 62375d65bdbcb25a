"""Stored runs name these, so they never change."""

from tests.puzzles import Photo
from tests.toys import Assorted


class Priced(Assorted):
    """Its argument has keys that JSON cannot hold."""

    def __init__(self, prices):
        self.prices = prices


class Backdrop(Photo):
    """The smallest image that the Nature CNN reads, for `auto_version=3`."""

    def __init__(self):
        super().__init__([36, 36])
