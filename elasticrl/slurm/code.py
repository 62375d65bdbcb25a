"""A job imports the code as it is when it starts, and says if that has changed since submission."""

import importlib.util
import json
import logging
import os
import sys
import sysconfig
from pathlib import Path

import xxhash

log = logging.getLogger(__name__)

#: In a job's environment: the file that `record_code` wrote for it.
SUBMITTED_CODE = "ELASTICRL_SUBMITTED_CODE"
_MOST_NAMED = 5


def record_code(folder: Path, config_file: Path, env_module: str) -> Path:
    """Of this package, the configs, and the user's own modules that the settings have imported."""
    files = {*Path(__file__).parents[1].rglob("*.py"), *_configs_of(config_file)}
    origins = [
        getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]
    ]
    origins += [_origin_of(env_module)] if env_module else []
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    files |= {Path(each).absolute() for each in origins if each and not each.startswith(installed)}
    text = json.dumps({str(file): _digest(file) for file in sorted(files)}, indent=0)
    record = folder / f"code-{xxhash.xxh32_hexdigest(text.encode())}.json"
    record.write_text(text)
    return record


def warn_if_changed() -> None:
    if not (record := os.environ.get(SUBMITTED_CODE)):
        return
    try:
        submitted = json.loads(Path(record).read_bytes())
    except (OSError, ValueError) as error:
        log.warning(
            "Cannot tell whether the code has changed since the job was submitted: %s", error
        )
        return
    if changed := [file for file, digest in submitted.items() if _digest(Path(file)) != digest]:
        more = f" and {len(changed) - _MOST_NAMED} more" * (len(changed) > _MOST_NAMED)
        log.warning(
            "The code has changed since this job was submitted, and runs as it is now: %s%s.",
            *(", ".join(changed[:_MOST_NAMED]), more),
        )


def _configs_of(file: Path, seen: frozenset[Path] = frozenset()) -> set[Path]:
    """It, and the files beside it that it names, as under `defaults`."""
    text = file.read_text(errors="replace")
    named = {each for each in file.parent.glob("*.y*ml") if each.stem in text} - seen - {file}
    return {file}.union(*(_configs_of(each, seen | named | {file}) for each in named))


def _origin_of(module: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec and spec.has_location else None


def _digest(file: Path) -> str | None:
    try:
        return xxhash.xxh3_64_hexdigest(file.read_bytes())
    except OSError:
        return None
