"""`broker --announce`."""

import pytest

from elasticrl.cli.broker import _announced, _for_other_nodes
from elasticrl.cluster.address import parse_address
from elasticrl.errors import UserError


def test_a_broker_removes_its_own_address_but_not_its_successors(tmp_path):
    file = tmp_path / "run/broker.address"
    with _announced(file, "node1:1"):
        assert file.read_text() == "node1:1\n"
    assert not list(file.parent.iterdir())
    with _announced(file, "node1:1"):
        file.write_text("node2:2\n")
    assert file.read_text() == "node2:2\n"


def test_a_folder_is_refused(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(UserError, match="Cannot write"), _announced(tmp_path / "folder", "a:1"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_wildcard_is_never_announced():
    host, port = parse_address(_for_other_nodes("0.0.0.0:4431"))
    assert (host != "0.0.0.0", port) == (True, 4431)
    assert _for_other_nodes("127.0.0.1:4431") == "127.0.0.1:4431"
