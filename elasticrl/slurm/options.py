"""Tells sbatch's options from settings on a command line, and writes them into a script."""

import difflib
import re
from collections import deque
from collections.abc import Collection, Sequence
from types import MappingProxyType

from elasticrl.errors import UserError

_ONE_PEER_A_TASK = "each task of the array is one peer, and -n says how many"
_REFUSED = MappingProxyType(
    {
        "-a|--array|--ntasks|--ntasks-per-node": _ONE_PEER_A_TASK,
        "--wrap": "the job runs the peer. To change the script, edit the output of --dry",
        "-M|--clusters?": "export SLURM_CLUSTERS instead, which squeue follows too",
        "-Q|--quiet|-W|--wait|--test-only": "the job's id is needed at once",
    }
)


def separate(words: Sequence[str], keys: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """sbatch's options, each as one word, and the settings.

    An option takes the next word as its value, unless that is an option or sets one of `keys`.
    So it need not be known which of SLURM's options take one.
    """
    options, settings = [], []
    remaining = deque(word for word in words if word != "--")
    while remaining:
        if not (word := remaining.popleft()).startswith("-"):
            settings.append(word)
            continue
        is_long = word.startswith("--")
        name = word.partition("=")[0] if is_long else word[:2]
        for names, reason in _REFUSED.items():
            if re.fullmatch(names, name):
                raise UserError(f"{name} cannot be passed to sbatch: {reason}.")
        if word == name and remaining and _is_value(word, remaining[0], keys):
            word += "=" * is_long + remaining.popleft()
        options.append(word)
    return options, settings


def _is_value(option: str, word: str, keys: Collection[str]) -> bool:
    if not (setting := re.match(r"\+*([a-z]\w*)(\.[^=]*)?=", word)):
        return not re.match(r"-\D", word)
    if setting[1] not in keys and (near := difflib.get_close_matches(setting[1], keys, 1, 0.9)):
        raise UserError(
            f"Is '{word}' a setting? Then it is spelled '{near[0]}'. If it is the value of "
            f"{option}, join the two into one word."
        )
    return setting[1] not in keys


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
