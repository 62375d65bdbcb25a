"""Which of a run's settings are shared: those about the policy, and none about the machine."""

import dataclasses
import re
from typing import Any

from elasticrl.config import Config

#: A path from a root or a home, a URL, or HOST:PORT.
_PLACE = re.compile(r"(/|~|[A-Za-z]:\\).+|\w[\w+.-]*://.+|[\w.\[\]:-]*[\w\]]:\d{2,5}", re.DOTALL)


def public_flags(config: Config) -> tuple[dict[str, Any], list[str]]:
    """The flags to export, and the names of those that were held back."""
    flags = config.to_flags()
    keys = {key for key, role in config.roles().items() if role.export}
    keys |= set(config.ask_each("also_agreed"))
    public = {
        key: value for key, value in flags.items() if key in keys and not _names_a_place(value)
    }
    public["addons"] = [name for name in config.addons if name != "kickstarting"]  # it needs a path
    if config.num_actor_cpus == 0:  # which says that its steps are cheap
        public["num_actor_cpus"] = 0
    kwargs = {key: value for key, value in config.env.kwargs.items() if not _names_a_place(value)}
    withheld = [f"env.kwargs.{key}" for key in config.env.kwargs if key not in kwargs]
    wrappers = []
    for name, arguments in config.env.listed_wrappers():
        kept = {key: value for key, value in arguments.items() if not _names_a_place(value)}
        wrappers.append({"name": name, "kwargs": kept})
        withheld += [f"{name}'s {key} in env.wrappers" for key in arguments if key not in kept]
    public["env"] = dataclasses.asdict(config.env) | {"kwargs": kwargs, "wrappers": wrappers}
    return public, withheld + [key for key in flags if key in keys and key not in public]


def _names_a_place(value: Any) -> bool:
    if isinstance(value, dict):
        return _names_a_place([*value, *value.values()])
    if isinstance(value, list | tuple):
        return any(map(_names_a_place, value))
    return isinstance(value, str) and bool(_PLACE.fullmatch(value))
