"""Reads YAML files, within the limits and with each word's text kept, and composes them."""

import dataclasses
import json
import re
import warnings
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from elasticrl.config import limits
from elasticrl.config.overrides import hydra_cause, quoted
from elasticrl.config.references import escaped
from elasticrl.config.typed import Typed, as_key, typed
from elasticrl.errors import UserError
from elasticrl.nest import map_leaves
from elasticrl.privacy import FROM_ENVIRONMENT, references_in

#: Hydra carries only plain values, so a `Typed` travels through it as text with this in front.
_MARK = "\0"
_FOR_HYDRA = ("defaults", "hydra")


def read_yaml(file: Path) -> dict[str, Any]:
    """As OmegaConf reads it, but with a `Typed` for each word that could mean something else."""

    class Loader(get_yaml_loader()):  # type: ignore[misc]
        def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
            value = super().construct_object(node, deep)
            is_bare = isinstance(node, yaml.ScalarNode) and not node.style
            is_tagged = is_bare and node.tag != self.resolve(type(node), node.value, (True, False))
            return typed(node.value, value, in_file=True) if is_bare and not is_tagged else value

        def construct_mapping(self, node: yaml.Node, deep: bool = False) -> Any:
            pairs = super().construct_mapping(node, deep).items()
            return {as_key(key): each for key, each in pairs}

    try:
        if file.stat().st_size > limits.MOST_BYTES:
            raise UserError(f"{file} is larger than {limits.MOST_BYTES:,} bytes, the limit.")
        text = file.read_text("utf-8-sig")
        limits.check_yaml(str(file), text)
        values = yaml.load(text, Loader)
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, OSError, ValueError) as error:
        cause = " ".join(str(error).replace(' in "<unicode string>",', " at").split())
        raise UserError(f"Cannot read {file}: {cause}") from error
    if not isinstance(values, dict | None):
        raise UserError(f"{file} must be a mapping, with lines like `key: value`.")
    return values or {}


class TypedFiles(FileConfigSource):
    """Makes Hydra read each file that it composes through `read_yaml`."""

    @staticmethod
    def scheme() -> str:
        return "typed"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        header = self._get_header_dict(file.read_text("utf-8-sig")[:512])
        return ConfigResult(self.provider, self.full_path(), _as_config(file), header)


def composed(file: Path, shipped: Path) -> dict[str, Any]:
    """With all that its `defaults` name, beside it or among the `shipped` configs."""
    try:
        config = _by_hydra(file, shipped) if _needs_hydra(file) else _as_config(file)
    except RecursionError:
        raise UserError(f"{file} includes itself, through its `defaults`.") from None
    except (HydraException, OmegaConfBaseException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {hydra_cause(error)}") from error
    if not (values := OmegaConf.to_container(config, resolve=False)):
        raise UserError(f"{file} holds no settings. Add some, or leave out --config-name.")
    return dict(map_leaves(_unmarked, values))


def as_written(values: dict[str, Any]) -> str:
    """A file that loads as exactly these flags: all text is quoted, and none is a new reference."""

    class Dumper(yaml.SafeDumper):
        def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
            is_word = re.fullmatch(r"[a-z_][\w.-]*", value) and typed(value, value, True) is value
            is_text = tag.endswith(":str")
            return super().represent_scalar(tag, value, '"' if is_text and not is_word else style)

    inert = escaped(values, references_in(values))
    inert.pop(FROM_ENVIRONMENT, None)
    return yaml.dump(inert, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _as_config(file: Path) -> DictConfig:
    pairs = read_yaml(file).items()
    return OmegaConf.create(
        {key: map_leaves(_for_hydra if key in _FOR_HYDRA else _marked, each) for key, each in pairs}
    )


def _needs_hydra(file: Path) -> bool:
    """Hydra is slow, mostly over its own configs, and a sweep loads one file many times."""
    return any(key in _FOR_HYDRA for key in read_yaml(file)) or b"@package" in file.read_bytes()


def _by_hydra(file: Path, shipped: Path) -> DictConfig:
    Plugins.instance().register(TypedFiles)
    with warnings.catch_warnings(action="ignore"), hydra.initialize(version_base=None):
        GlobalHydra.instance().clear()  # no public way gives the main folder a scheme
        Hydra.create_main_hydra2("app", create_config_search_path(f"typed://{file.parent}"))
        return hydra.compose(file.name, [f"hydra.searchpath=[{quoted(f'typed://{shipped}')}]"])


def _for_hydra(leaf: Any) -> Any:
    return leaf.text if isinstance(leaf, Typed) else leaf


def _marked(leaf: Any) -> Any:
    if isinstance(leaf, str) and leaf.startswith(_MARK):
        leaf = Typed(leaf, leaf, in_file=True)
    return _MARK + json.dumps(dataclasses.astuple(leaf)) if isinstance(leaf, Typed) else leaf


def _unmarked(leaf: Any) -> Any:
    is_marked = isinstance(leaf, str) and leaf.startswith(_MARK)
    return Typed(*json.loads(leaf.removeprefix(_MARK))) if is_marked else leaf
