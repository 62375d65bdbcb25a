"""The batch scripts of a run's peers and of its broker."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from elasticrl.slurm.options import directive
from elasticrl.slurm.records import Records


class Script(NamedTuple):
    options: list[str]
    arguments: list[str]
    variables: Mapping[str, str] = MappingProxyType({})
    #: Those of `arguments` that reach the job through sbatch's environment, and not its text.
    secrets: Sequence[str] = ()

    def secret_variables(self) -> dict[str, str]:
        return {f"ELASTICRL_SECRET_{n}": word for n, word in enumerate(self.secrets, 1)}

    def text(self) -> str:
        # With exec, signals reach Python and not a shell, whose death would end the job at once.
        python = shlex.join([sys.executable, *self.arguments[:2]])
        hidden = {word: f'"${{{name}:?}}"' for name, word in self.secret_variables().items()}
        words = (hidden.get(word) or shlex.quote(word) for word in self.arguments[2:])
        command = " \\\n    ".join([python, *words])
        exports = (f"export {name}={shlex.quote(text)}" for name, text in self.variables.items())
        directives = map(directive, self.options)
        return "\n".join(["#!/bin/sh", *directives, "", *exports, f"exec {command}", ""])


def peers_script(
    name: str, savedir: Path, count: int, options: Sequence[str], arguments: Sequence[str]
) -> Script:
    """Of two options with one name the later wins, so the user's come last."""
    ours = [*_common(name, savedir, "peer-%A_%a.out"), f"--array=0-{count - 1}"]
    return Script([*ours, *options], ["-m", "elasticrl.experiment", *arguments])


def broker_script(name: str, savedir: Path, listen: str, options: Sequence[str]) -> Script:
    ours = [*_common(f"{name}/broker", savedir, "broker-%j.out"), "--cpus-per-task=1"]
    if not any(option.startswith("--mem") for option in options):
        ours.append("--mem=2G")
    records = Records(savedir)
    arguments = [listen, f"--announce={records.address}", f"--while-queued={records.peer_jobs}"]
    return Script([*ours, *options], ["-m", "elasticrl.broker", *arguments])


def _common(name: str, savedir: Path, output: str) -> list[str]:
    options = [f"--job-name={' '.join(name.split())}", "--ntasks=1", "--requeue"]
    folder = str(Records(savedir).folder)
    # sbatch cannot fill in a name that has one of these, and then its own default has to do.
    if not re.search(r"[\\\r\n]", folder):
        options.append(f"--output={folder.replace('%', '%%')}/{output}")
    return [*options, "--open-mode=append"]
