"""Tells sbatch's options from settings on a command line, and writes them into a script."""

import re
from collections.abc import Sequence
from types import MappingProxyType

from elasticrl.errors import UserError

#: Options that take no value, or one only after "=". Any other takes the next word.
_FLAGS = re.compile(
    r"-[HOksv]+|--(contiguous|exclusive|get-user-env|hold|ignore-pbs|nice|no-kill|no-requeue"
    r"|overcommit|oversubscribe|parsable|propagate|reboot|requeue|spread-job|stepmgr"
    r"|use-min-nodes|verbose)"
)
_ONE_PEER_A_TASK = "each task of the array is one peer, and -n says how many"
_REFUSED = MappingProxyType(
    {
        "-a|--array|--ntasks|--ntasks-per-node": _ONE_PEER_A_TASK,
        "--wrap": "the job runs the peer. To change the script, edit the output of --dry",
        "-M|--clusters?": "export SLURM_CLUSTERS instead, which squeue follows too",
        "-Q|--quiet|-W|--wait|--test-only": "the job's id is needed at once",
    }
)


def separate(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """sbatch's options, each as one word, and the settings."""
    options, settings = [], []
    remaining = iter(word for word in words if word != "--")
    for word in remaining:
        if not word.startswith("-"):
            settings.append(word)
            continue
        is_long = word.startswith("--")
        name = word.partition("=")[0] if is_long else word[:2]
        for names, reason in _REFUSED.items():
            if re.fullmatch(names, name):
                raise UserError(f"{name} cannot be passed to sbatch: {reason}.")
        if word == name and not _FLAGS.fullmatch(word):
            if (value := next(remaining, None)) is None:
                raise UserError(f"sbatch's option {word} needs a value.")
            word += f"={value}" if is_long else value
        options.append(word)
    return options, settings


def also_after(job_id: str, options: Sequence[str]) -> list[str]:
    """The options, with the start of this job added to what they wait for."""
    given = (re.fullmatch(r"(?:--dep[a-z]*=|-d)(.+)", option) for option in options)
    awaited = [match[1] for match in given if match][-1:]
    if any("?" in each for each in awaited):  # SLURM cannot mix "any of" with "all of"
        return list(options)
    return [*options, f"--dependency={','.join([*awaited, f'after:{job_id}'])}"]


def directive(option: str) -> str:
    """sbatch reads these lines itself, with quoting rules of its own."""
    if re.search(r"[\r\n]", option):
        raise UserError(f"An option for sbatch cannot hold a line break: {option!r}.")
    head, value = re.split(r"(?<==)", option, maxsplit=1) if "=" in option else ("", option)
    if re.search(r"""[\s"'#\\]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {head}{value}"
