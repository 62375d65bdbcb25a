"""How a component says what each of its settings is for."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Role(NamedTuple):
    #: Peers must have the same value to train together.
    agree: bool = True
    #: It is written into an export.
    export: bool = True
    #: It names a file or a folder, and is made absolute.
    path: bool = False
    #: A warm start takes it from its checkpoint. A path that does is a source of first weights.
    builds_model: bool = False


#: As a settings class's `default_role`, for those of its own fields that do not say otherwise.
LOCAL = Role(agree=False, export=False)
ARCHITECTURE = Role(builds_model=True)


def setting(
    default: Any,
    *,
    agree: bool | None = None,
    export: bool | None = None,
    path: bool = False,
    builds_model: bool | None = None,
) -> Any:
    """A field of a `Settings` dataclass. A plain field is agreed on and exported.

    Args:
        default: its value unless one is given.
        agree: whether peers must have the same value to train together.
        export: whether it is written into an export. It follows `agree` unless given.
        path: it names a file or a folder, so it is neither of those, and is made absolute.
        builds_model: whether a warm start takes it from its checkpoint, as it does a model's own.
    """
    agree = False if path and agree is None else agree
    builds_model = False if path and builds_model is None else builds_model
    said = Role(agree, agree if export is None else export, path, builds_model)  # type: ignore[arg-type]
    metadata = {key: value for key, value in said._asdict().items() if value is not None}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def own_fields(settings: type) -> Iterator[dataclasses.Field]:
    """Those that this class declares, and does not just inherit."""
    declared = vars(settings).get("__annotations__", {})
    if "__dataclass_fields__" in vars(settings):
        yield from (field for field in dataclasses.fields(settings) if field.name in declared)


def has_default(field: dataclasses.Field) -> bool:
    return not field.default is field.default_factory is dataclasses.MISSING


def roles_of(schema: type, usual_roles: Mapping[type, Role]) -> dict[str, Role]:
    """By key. A subclass that changes a default keeps its role."""
    roles: dict[str, Role] = {}
    for settings in reversed(schema.__mro__):
        usual = vars(settings).get("default_role") or usual_roles.get(settings, Role())
        for field in own_fields(settings):
            said = {key: field.metadata[key] for key in Role._fields if key in field.metadata}
            roles[field.name] = roles.get(field.name, usual)._replace(**said)
    return roles
