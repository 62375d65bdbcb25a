import pytest

from elasticrl.supervisor.shares import share_out, visible_gpus


@pytest.mark.parametrize(
    ("count", "cores", "expected"),
    [
        (2, [0, 4, 1, 5], [[0, 4], [1, 5]]),
        (3, [2, 3, 4, 5, 6, 7, 8], [[2, 3], [4, 5], [6, 7, 8]]),
        (4, [0, 1], [[0], [0], [1], [1]]),
    ],
)
def test_every_core_is_used_and_every_peer_has_one(count, cores, expected):
    assert [share.cores for share in share_out(count, cores, [])] == expected


@pytest.mark.parametrize(("visible", "expected"), [("3,5", ["3", "5", "3"]), ("", [None] * 3)])
def test_peers_take_turns_at_the_visible_gpus(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [share.gpu for share in share_out(3, [0], visible_gpus())] == expected
