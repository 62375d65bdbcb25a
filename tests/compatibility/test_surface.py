"""A program that follows the manual keeps working. To take a line out, give the upgrade step."""

from pathlib import Path

import pytest

from tests.compatibility.surface import still_accepts, surface

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_all_that_is_pinned_still_holds():
    now = {line.partition("(")[0]: line for line in surface()}
    broken = [
        line
        for line in PINNED
        if (name := line.partition("(")[0]) not in now or not still_accepts(now[name], line)
    ]
    assert broken == []


def test_all_that_is_public_is_pinned():
    missing = [line for line in surface() if line not in PINNED]
    assert not missing, "Add to surface.txt:\n" + "\n".join(missing)


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("f(a, b=, *, c=)", True),
        ("f(a=, b=, d=, *, c=, e=)", True),
        ("f(a, b=, c=)", True),
        ("f(b=, a=, *, c=)", False),
        ("f(a, b, *, c=)", False),
        ("f(a, *, b=, c=)", False),
        ("f(a, b=)", False),
        ("f(a, b=, *, c=, d)", False),
    ],
)
def test_what_counts_as_a_break(new, is_compatible):
    assert still_accepts(new, "f(a, b=, *, c=)") == is_compatible
