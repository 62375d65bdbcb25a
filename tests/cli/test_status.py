import json
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from elasticrl.cli import main, status
from elasticrl.cluster import Broker, Group, Rpc, read_directory
from elasticrl.reporting.roster import roster
from tests.integration.lab import free_address, wait_for

ODD_NAME = "[bold]:smile:\x1b[2J\nant"


@pytest.fixture
def broker():
    with closing(Broker()) as broker:
        broker.listen("127.0.0.1:0")
        yield broker


@pytest.fixture
def join(broker):
    with ExitStack() as stack:

        def join(group_name, name, **info):
            rpc = stack.enter_context(closing(Rpc()))
            rpc.set_name(name)
            rpc.connect(broker.address)
            group = stack.enter_context(closing(Group(rpc, group_name)))
            group.set_info(info)

            def is_listed():
                broker.update()
                group.update()
                peers = read_directory(broker.address, 30)["groups"].get(group_name, [])
                return any(peer["phase"] == "member" for peer in peers)

            wait_for(is_listed, f"{name} in the directory")

        yield join


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(status, "TIMEOUT_SECONDS", 30)


def test_it_lists_groups_and_keeps_names_as_text(broker, join, capsys):
    join("first", "bee", rate=1234.0)
    join(ODD_NAME, ODD_NAME, rate="fast", savedir=ODD_NAME, blob=b"\0")
    assert main(["status", broker.address]) == 0
    text = capsys.readouterr().out
    assert "first: 1 peer, 1,234 steps/s" in text
    assert text.count(r"[bold]:smile:\x1b[2J\nant") == 2
    assert "\x1b" not in text

    assert main(["status", broker.address, "--json"]) == 0
    groups = json.loads(capsys.readouterr().out)["groups"]
    assert groups["first"][0]["info"] == {"rate": 1234.0}
    assert groups[ODD_NAME][0]["name"] == ODD_NAME


def test_the_table():
    ant = {"name": "ant", "address": "node1:7", "phase": "member", "is_leader": True}
    ant |= {"version": 1200, "steps": 64000, "last_heard": 0.4}
    ant["info"] = {"rate": 900.0, "savedir": "runs/a"}
    peers = [ant | {"name": "old", "last_heard": 42}, ant, ant | {"name": "蜂", "is_leader": False}]
    assert roster("node1:4431", {"uptime": 600, "groups": {"a": peers}}).plain.splitlines() == [
        "Broker at node1:4431, up 10 min.",
        "",
        "a: 2 peers, 1,800 steps/s, saving to runs/a",
        "  PEER  STATE   VERSION   STEPS  STEPS/S     HEARD  ADDRESS",
        "  old   silent    1,200  64,000        -  42 s ago  node1:7",
        "  ant   leader    1,200  64,000      900   0 s ago  node1:7",
        "  蜂    member    1,200  64,000      900   0 s ago  node1:7",
    ]


def test_an_empty_broker_is_found_through_a_file(broker, tmp_path, capsys):
    (tmp_path / "broker").write_text(f"{broker.address}\n")
    assert main(["status", f"@{tmp_path}/broker"]) == 0
    hint = f"No peers. Start one with: python -m elasticrl.experiment connect={broker.address}\n"
    assert capsys.readouterr().out.endswith(hint)


def test_a_watch_outlasts_the_broker_and_ends_on_ctrl_c(broker, monkeypatch, capsys):
    has_closed = threading.Event()

    def between_looks(_):
        if has_closed.is_set():
            raise KeyboardInterrupt
        broker.close()
        has_closed.set()
        monkeypatch.setattr(status, "TIMEOUT_SECONDS", 0.2)

    monkeypatch.setattr(status, "time", SimpleNamespace(sleep=between_looks))
    assert main(["status", broker.address, "--watch", "--json"]) == 0
    before, after = map(json.loads, capsys.readouterr().out.splitlines())
    assert before["groups"] == {}
    assert "No broker answered" in after["error"]


@pytest.mark.parametrize(
    ("address", "message"),
    [("node7", "not an address"), ("@absent", "Cannot read"), (None, "No broker answered")],
)
def test_a_bad_address_gets_one_line(address, message, capsys, monkeypatch):
    monkeypatch.setattr(status, "TIMEOUT_SECONDS", 0.2)
    assert main(["status", address or free_address(), "--watch"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_address_file_may_be_under_the_home_folder(broker, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "broker.address").write_text(f"{broker.address}\r\n")
    assert main(["status", "@~/broker.address", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["broker"] == broker.address
