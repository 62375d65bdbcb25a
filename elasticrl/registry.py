"""Finds components by name. Nothing is imported until it is asked for.

A component is named `module:Class`, or by an entry point in the group `elasticrl.<kind>`. The
built-in ones are entry points too, in an `entry_points.txt` beside their code, so that they need
no installing.
"""

import functools
import inspect
import pkgutil
import sys
import sysconfig
import zlib
from fnmatch import fnmatchcase
from importlib.metadata import EntryPoint, PathDistribution, entry_points
from pathlib import Path
from types import CodeType, MappingProxyType
from typing import Any

from elasticrl.errors import RunError, UserError, suggestion

#: The setting that names a component of each kind.
KEYS = MappingProxyType(
    {
        "environments": "env.name",
        "models": "model",
        "algorithms": "algorithm",
        "addons": "addons",
        "optimizers": "optimizer",
    }
)
#: Wrappers are named like components, but bring no settings, and the built-in ones are Gymnasium's.
ALL_KEYS = MappingProxyType({**KEYS, "wrappers": "env.wrappers"})
#: Begins the name of an object that was passed from Python, and that cannot be imported.
UNIMPORTABLE = "<"


@functools.cache
def built_in(kind: str) -> tuple[EntryPoint, ...]:
    files = sorted(Path(__file__).parent.glob("*/entry_points.txt"))
    points = (point for file in files for point in PathDistribution(file.parent).entry_points)
    return tuple(point for point in points if point.group == f"elasticrl.{kind}")


def names(kind: str) -> list[str]:
    return [point.name for point in (*built_in(kind), *entry_points(group=f"elasticrl.{kind}"))]


def switches() -> list[str]:
    """hihack's keys that bring a component in, as `use_kickstarting` does."""
    return [point.name for point in built_in("switches")]


def is_built_in(kind: str, name: str) -> bool:
    return bool(_matching(built_in(kind), name))


def registered(kind: str, name: str) -> EntryPoint | None:
    """An entry point's own name may be a pattern, as `Suite/*`. A built-in one comes first."""
    points = _matching(built_in(kind), name) or _matching(
        entry_points(group=f"elasticrl.{kind}"), name
    )
    if len(targets := sorted({point.value for point in points})) > 1:
        raise UserError(
            f"{KEYS[kind]}={name} is offered by {' and by '.join(targets)}. Uninstall one."
        )
    return points[0] if points else None


def load(kind: str, name: str) -> Any:
    """The component, or a UserError that says why not."""
    key = ALL_KEYS.get(kind, kind)
    if name.startswith(UNIMPORTABLE):
        raise UserError(
            f"{key}={name} was an object in a Python program, and cannot be imported. Pass it "
            f"again, as in elasticrl.load_run(savedir, {key.removesuffix('.name')}=...), or give "
            f"{key}=module:Name."
        )
    point = None if ":" in name else registered(kind, name)
    if point is None and ":" not in name:
        known = names(kind)
        raise UserError(
            f"There is no {kind.removesuffix('s')} '{name}'.{suggestion(name, known)} "
            f"Use one of {', '.join(known)}, or package.module:Class."
        )
    try:
        found = point.load() if point else pkgutil.resolve_name(name)
    except RunError:
        raise
    except (ImportError, AttributeError, ValueError, SystemExit) as error:
        raise UserError(
            f"Cannot load {key}={name}: {error}. Check the name, and PYTHONPATH."
        ) from error
    # Names and arguments come from checkpoints too, and must not make `os:system` a component.
    package = str(getattr(getattr(found, "func", found), "__module__", "")).partition(".")[0]
    if package in sys.stdlib_module_names and callable(found) and not _shadows_it(package):
        raise UserError(f"{key}={name} is part of Python's own library, and no component.")
    return found


def _shadows_it(package: str) -> bool:
    """Whether a user's own module has taken the name of one of Python's."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return bool(file) and not str(file).startswith(sysconfig.get_path("stdlib"))


def name_of(component: Any) -> str:
    """What stands for a class or a function in a run's settings."""
    function = getattr(component, "func", component)  # of a partial
    name = f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"
    try:
        if pkgutil.resolve_name(name) is component:
            return name
    except (ImportError, AttributeError, ValueError):
        pass
    if isinstance(component, functools.partial):  # hashed, since names are exported
        plain = [
            (key, each)
            for key, each in (*enumerate(component.args), *component.keywords.items())
            if isinstance(each, str | int | float)
        ]
        name += f" {zlib.crc32(repr(sorted(plain, key=repr)).encode()):08x}"
    return f"{UNIMPORTABLE}{name}>"


def source_digest(component: Any) -> str | None:
    """Of a script's own code, or of a lambda: their names tell nothing apart."""
    function = getattr(component, "func", component)
    if not name_of(function).startswith(("__main__:", UNIMPORTABLE)):
        return None
    members = vars(function).values() if isinstance(function, type) else [function]
    codes = [each.__code__ for each in members if inspect.isfunction(each)]
    return f"{zlib.crc32(repr(list(map(_essence, codes))).encode()):08x}"


def _essence(value: Any) -> Any:
    """Its names and constants, which unlike its source every interpreter keeps."""
    if isinstance(value, CodeType):
        return value.co_names, list(map(_essence, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _matching(points: Any, name: str) -> list[EntryPoint]:
    return [point for point in points if fnmatchcase(name, point.name)]
