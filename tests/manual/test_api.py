"""docs/api.md says what the docstrings say, and they leave nothing public out."""

from typing import NamedTuple

import elasticrl
from tools import api_reference


def test_the_page_is_fresh():
    assert api_reference.PAGE.read_text() == api_reference.page(), "run tools/api_reference.py"


def test_everything_public_is_explained():
    assert api_reference.all_gaps() == []


def test_a_new_name_needs_a_section(monkeypatch):
    monkeypatch.setattr(elasticrl, "__all__", ["train", "untrain"])
    assert "SECTIONS lacks untrain" in api_reference.all_gaps()


class Careless(NamedTuple):
    """Names `told`."""

    told: int
    #: Has a comment.
    commented: int
    forgotten: int

    def silent(self):
        return self

    def partial(self, named, listed, grouped, *, left_out=0):
        """Says what `named` is, and has left_out as a mere word.

        Args:
            listed, grouped: together, and on
                two lines.
            removed: since.
        """


def test_each_kind_of_gap_is_found():
    assert list(api_reference.gaps(api_reference.entry_of("Careless", Careless))) == [
        "Careless does not explain forgotten",
        "Careless.silent has no docstring",
        "Careless.partial does not explain left_out",
        "Careless.partial has no argument removed",
    ]
