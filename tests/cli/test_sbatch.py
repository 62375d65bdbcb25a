"""What needs no SLURM. tests/slurm has the rest."""

import os
import subprocess
from dataclasses import dataclass

import pytest
import yaml

from elasticrl import Addon
from elasticrl.cli import main
from elasticrl.slurm.options import also_after, separate
from tests.integration.lab import free_address


class Cheering(Addon):
    @dataclass
    class Settings:
        cheers: int = 1


@pytest.fixture
def sbatch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        actual = main(["sbatch", "-cn", "debug", *arguments])
        captured = capsys.readouterr()
        assert actual == status, captured.err
        return captured

    return run


@pytest.fixture
def unused_sbatch(tmp_path_factory, monkeypatch):
    """One that is there to be found, for checks that have to fail before it is called."""
    program = tmp_path_factory.mktemp("bin") / "sbatch"
    program.write_text('#!/bin/sh\ntouch "$0.called"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    yield
    assert not program.with_suffix(".called").exists()


def directives(script):
    return [line.split(" ", 1)[1] for line in script.splitlines() if line.startswith("#SBATCH")]


def test_dry_prints_the_script_alone_and_changes_nothing(sbatch, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("ELASTICRL_TOKEN")
    script = sbatch("-n", "8", "--dry", "-p", "low", "--gpus", "1", "--cpus", "10", "-Cv100").out
    assert script.startswith("#!/bin/sh\n")
    assert script.count("#!") == 1
    wanted = {"--array=0-7", "--requeue", "--partition=low", "--gpus=1", "--cpus-per-task=10"}
    assert wanted | {"-Cv100"} <= set(directives(script))
    assert not list(tmp_path.iterdir())


def test_the_token_stays_out_of_scripts(sbatch):
    assert os.environ["ELASTICRL_TOKEN"] not in "".join(sbatch("--dry"))


def test_the_broker_job_shares_the_queue_but_not_the_hardware(sbatch):
    options = ["-A", "lab", "--gpus", "1", "--mem", "64G", "--broker-option=--qos=long"]
    broker = set(directives(sbatch("--dry", *options).err))
    assert {"--account=lab", "--qos=long", "--requeue"} <= broker
    assert not {"--gpus=1", "--mem=64G"} & broker


@pytest.mark.parametrize("partition", ["--partition=cpu", "-pcpu"])
def test_a_broker_in_another_partition_takes_no_time_limit_from_the_peers(sbatch, partition):
    assert "--time=3-0" in directives(sbatch("--dry", "-t", "3-0").err)
    assert "--time" not in sbatch("--dry", "-t", "3-0", f"--broker-option={partition}").err


def test_a_dependency_of_the_users_is_kept_however_it_is_spelled():
    for option in ("-d", "--depend=", "--dependency="):
        assert also_after("9", [f"{option}afterok:5"])[-1] == "--dependency=afterok:5,after:9"
    assert also_after("9", ["-dafter:4?after:5"]) == ["-dafter:4?after:5"]


def test_with_connect_there_is_no_broker_job(sbatch):
    captured = sbatch("--dry", "connect=[::1]:4431")
    assert "'connect=[::1]:4431'" in captured.out
    assert "broker" not in captured.out + captured.err.replace(os.getcwd(), "")


def test_settings_reach_the_peer_intact_from_any_folder(sbatch, tmp_path):
    odd = """a b 'c' "d" $(touch x) `id` $HOME \\ ; # * %j ü\n#SBATCH --hold"""
    (tmp_path / "my configs").mkdir()
    (tmp_path / "my configs/mine.yaml").write_text("defaults: [debug, _self_]\nunroll_length: 3\n")
    script = sbatch(
        *("--dry", "-cp", "my configs", "-cn", "mine", f"entity={odd}", "group=${uid:}"),
        *("savedir=it's \\${here}", "env.kwargs.sizes=[1, 2]"),
    ).out
    shown = subprocess.run(
        ["sh", "-c", f"{script.rstrip()} --cfg"], cwd="/", capture_output=True, check=True
    )
    flags = yaml.safe_load(shown.stdout)
    assert (flags["entity"], flags["unroll_length"]) == (odd, 3)
    assert flags["env"]["kwargs"] == {"sizes": [1, 2]}
    assert flags["savedir"] == str(tmp_path / "it's ${here}")
    assert flags["connect"] == f"@{flags['savedir']}/broker.address"
    assert f"-{os.getpid()}-" in flags["group"], "each peer would draw a group of its own"


def test_options_are_told_from_settings():
    words = "seed=1 --export A=b --exclusive lr=2 -x node1 -H --gres=gpu:1 --nice group=g"
    options = ["--export=A=b", "--exclusive", "-xnode1", "-H", "--gres=gpu:1", "--nice"]
    assert separate(words.split(), ["seed", "lr", "group"]) == (
        options,
        ["seed=1", "lr=2", "group=g"],
    )


@pytest.mark.parametrize("flag", ["--spread-segments", "--oom-kill-step", "--of-next-year", "-Z"])
def test_no_option_swallows_a_setting(sbatch, flag):
    script = sbatch(
        "--dry", flag, "seed=7", flag, "env.kwargs.a=1", "--acctg-freq", "task=30", flag
    ).out
    assert directives(script)[-4:] == [flag, flag, "--acctg-freq=task=30", flag]
    assert "seed=7" in script.split() and "env.kwargs.a=1" in script.split()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["totl_steps=1"], "Did you mean 'total_steps'"),
        (["-n", "-1"], "not a whole number"),
        (["--array", "0-3"], "-n says how many"),
        (["--wrap=true"], "--wrap cannot"),
        (["--exclusive", "totl_steps=1"], "it is spelled 'total_steps'"),
        (["--comment", "a\nb"], "line break"),
        (["-n", "2", "local_name=me"], "same local_name"),
        (["-n", "0", "connect=127.0.0.1:1"], "no broker job"),
        (["--broker-listen", "nowhere"], "not an address"),
        (["--broker-option", "cpu"], "not an option"),
        (["connect=@missing"], "Cannot read the broker's address"),
        ([f"savedir={os.devnull}/run"], "Cannot write"),
    ],
)
def test_mistakes_are_one_line(sbatch, unused_sbatch, tmp_path, arguments, complaint):
    (line,) = sbatch(*arguments, status=2).err.splitlines()
    assert complaint in line
    assert not list(tmp_path.iterdir())


def test_a_silent_broker_is_found_before_submitting(sbatch, unused_sbatch, monkeypatch):
    monkeypatch.setattr("elasticrl.slurm.submission._BROKER_PATIENCE", 0.3)
    assert "No broker answered" in sbatch(f"connect={free_address()}", status=2).err


def test_without_slurm(sbatch, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no sbatch on this machine" in sbatch(status=2).err


@pytest.mark.parametrize("plus", ["", "+"])
def test_a_components_key_is_not_taken_for_an_options_value(sbatch, plus):
    addon = f"{plus}addons=[{__name__}:Cheering]"
    assert "#SBATCH --exclusive\n" in sbatch("--dry", addon, "--exclusive", "cheers=3").out
