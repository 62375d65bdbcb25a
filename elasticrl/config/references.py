"""`${key}` and `${oc.env:NAME}`. What comes from the environment is stored as it was written."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from elasticrl import registry
from elasticrl.config.limits import check_values
from elasticrl.config.overrides import uninterpolated
from elasticrl.config.schema import Config, Reference
from elasticrl.errors import UserError
from elasticrl.privacy import Place, by_place, fingerprint, replaced


def resolved(values: Mapping[str, Any]) -> dict[str, Any]:
    check_values("The config, with its ${references},", dict(values), follow_references=True)
    try:
        result: Any = OmegaConf.to_container(OmegaConf.create(dict(values)), resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"Cannot work out {error.full_key}: {cause}. For a literal '${{', write '\\${{'."
        ) from error
    return dict(result)


def resolved_where_possible(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Those of `keys` that can be worked out. `resolved` will say what is wrong with the others."""
    check_values("The config, with its ${references},", dict(values), follow_references=True)
    found = {}
    for key in keys:
        with contextlib.suppress(OmegaConfBaseException):
            value = _resolved_at(values, ("env", "name") if key == "env" else (key,))
            found[key] = {"name": value} if key == "env" else value
    return found


def from_variables(values: Mapping[str, Any]) -> dict[Place, str]:
    """The texts that read an environment variable, themselves or through other keys."""
    texts = {at: each for at, each in by_place(values).items() if isinstance(each, str)}
    found = {at: each for at, each in texts.items() if re.search(r"(?<!\\)\$\{\s*oc\.env:", each)}
    while True:
        names = {str(part) for at in found for part in at}
        more = {
            at: text
            for at, text in texts.items()
            if at not in found and names & set(re.findall(r"(?<!\\)\$\{[\w.]*?(\w+)\}", text))
        }
        if not more:
            return found
        found |= more


def remembering(config: Config, written: Mapping[Place, str]) -> Config:
    """`config`, whose `to_flags` gives those texts in place of their values.

    Not so for a number or a component's name: they are no secrets, and say what the run is.
    """
    values = by_place(dataclasses.asdict(config)) if written else {}
    return referring(
        config,
        {
            at: Reference(text, values[at], fingerprint(values[at]))
            for at, text in written.items()
            if isinstance(values.get(at), str | list | dict) and not _names_a_component(at)
        },
    )


def referring(config: Config, references: Mapping[Place, Reference]) -> Config:
    if not (references or config.references):
        return config
    return config.extended(references=MappingProxyType(dict(references)))


def read_again(config: Config) -> Config:
    """Stored settings, with what this process's variables say. Only a needed one must be set."""
    unread = [
        at
        for at, each in config.references.items()
        if each.value == each.written
        and at[0] not in ("savedir", "localdir", *config.doubts.values)
    ]
    if not unread:
        return config
    written, values = escaped(config.to_flags(), config.references), {}
    for at in unread:
        try:
            values[at] = _resolved_at(written, at)
        except OmegaConfBaseException as error:
            if at[0] == "env" or config.roles()[at[0]].export:
                key, cause = ".".join(map(str, at)), str(error).partition("\n")[0]
                raise UserError(
                    f"{key} is {config.references[at].written}: {cause}. Set it, or give {key}=..."
                ) from error
    new = config.with_values(replaced(dataclasses.asdict(config), lambda at, v: values.get(at, v)))
    known = {
        at: each._replace(value=values.get(at, each.value)) for at, each in new.references.items()
    }
    return referring(new, known)


def escaped(values: Mapping[str, Any], references: Collection[Place] = ()) -> dict[str, Any]:
    """So that nothing but `references` is read as one."""

    def inert(at: Place, value: Any) -> Any:
        return uninterpolated(value) if isinstance(value, str) and at not in references else value

    return dict(replaced(values, inert))


def _resolved_at(values: Mapping[str, Any], place: Place) -> Any:
    node: Any = OmegaConf.create(dict(values))
    for part in place:
        node = node[part]
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def _names_a_component(place: Place) -> bool:
    key = ".".join(part for part in place if isinstance(part, str))
    return key.removesuffix(".name") in ("env", "tasks", *registry.ALL_KEYS.values())
