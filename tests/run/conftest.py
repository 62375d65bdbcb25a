import logging

import pytest

from elasticrl.cli import main


@pytest.fixture
def cli(solo, tmp_path, monkeypatch, capsys, caplog):
    """Runs a command in this process, in a home of its own. Returns all that it said."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))

    def run(*arguments, status=0):
        capsys.readouterr()
        caplog.clear()
        with caplog.at_level(logging.INFO, "elasticrl"):
            actual = main([str(each) for each in arguments])
        said = "".join(capsys.readouterr()) + caplog.text
        assert actual == status, said
        return said

    return run


@pytest.fixture
def train(cli):
    """A lone peer of the `debug` recipe, which makes an update of each 32 steps."""

    def run(savedir, steps, *settings, status=0):
        own = f"savedir={savedir}", f"total_steps={steps}"
        return cli("train", "-cn", "debug", *own, *settings, status=status)

    return run
