"""Keys that the user gives and nothing reads, and what would read them."""

import functools
from collections.abc import Mapping

from elasticrl import registry
from elasticrl.config.composing import readers
from elasticrl.config.filling import Filled, fill, scheduled_in
from elasticrl.config.schema import Config
from elasticrl.config.values import unknown_key
from elasticrl.config.yaml_files import Written
from elasticrl.errors import UserError

MOST_READERS = 3


def unread_keys(config: Config, filled: Filled, file: Written | None = None) -> dict[str, str]:
    """With why each is refused. A recipe's keys are not among them."""
    idle = config.idle_keys()
    accepted = {
        *config.keys_read(),
        *config.ask_each("tolerated_keys"),
        *registry.switches(),
    }
    own = (
        [*file.own_keys, *scheduled_in({k: file.values[k] for k in file.own_keys})] if file else []
    )
    excused = {key for key in {*filled.given, *own} - accepted if f"~{key}" in filled.given}
    accepted |= {*excused, *(f"~{key}" for key in excused)}
    keys = [key for key in filled.given if key not in accepted]
    known = functools.cache(readers)
    if file and (own := [key for key in own if key not in accepted]):
        # The command line has replaced a component that the file's keys are for.
        alone = fill(file.values, (), {}).schema
        named = {key: file.values[key] for key in ("algorithm", "optimizer") if key in file.values}
        own = [key for key in own if key not in alone(**named).keys_read()]
        # `--cfg` and `fork` write this key, and have written those of every component.
        is_stored = "auto_version" in file.values
        keys += [key for key in own if not (is_stored and (key in idle or key in known()))]

    def refusal(key: str) -> str:
        if key not in idle and filled.failures:  # it may be that component's
            return str(filled.failures[0])
        if reader := idle.get(key) or " or ".join(known().get(key, ())[:MOST_READERS]):
            return f"Nothing in this run reads {key}, which is for {reader}. Leave it out."
        return str(unknown_key(str(key), {*config.keys_read(), *known()}))

    return {key: refusal(key) for key in keys}


def excuses(config: Config) -> list[str]:
    """The words by which one job of several passes over the keys that are for the others."""
    return [f"~{key}" for key in config.unread]


def require_read(*unread: Mapping[str, str]) -> None:
    """Of several jobs, it is enough that one reads a key."""
    for key, refusal in unread[0].items() if unread else ():
        if all(key in each for each in unread):
            raise UserError(refusal)
