"""Stored runs name these, so they never change."""

from tests.toys import Assorted


class Priced(Assorted):
    """Its argument has keys that JSON cannot hold."""

    def __init__(self, prices):
        self.prices = prices
