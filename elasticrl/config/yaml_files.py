"""Finds YAML files, reads them within the limits and with their words kept, and composes them."""

import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from elasticrl.config import limits
from elasticrl.config.overrides import hydra_cause, quoted
from elasticrl.config.references import escaped
from elasticrl.config.values import Word, as_key, word
from elasticrl.errors import UserError, suggestion
from elasticrl.nest import map_leaves
from elasticrl.privacy import FROM_ENVIRONMENT, references_in

SUFFIXES = (".yaml", ".yml")
#: Hydra carries only plain values, so a `Word` travels through it as text with this in front.
_MARK = "\0"
#: And what the shipped recipes say travels a second time, under this key.
_RECIPES = "_recipes_"
_FOR_HYDRA = ("defaults", "hydra")


class Written(NamedTuple):
    values: dict[str, Any]
    #: Those that the user's files set, and no shipped recipe.
    own_keys: list[str]
    #: The file's, without its suffix.
    name: str | None = None


def shipped_configs() -> Path:
    """Beside the package in a checkout, and inside it in a wheel."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "experiment_configs"
    return installed if installed.is_dir() else package.parent / "experiment_configs"


def find_config_file(name: str, folder: str | None) -> Path:
    path = Path(name).expanduser()
    is_path = folder is None and name.endswith(SUFFIXES) and ("/" in name or path.exists())
    directory = Path(folder).expanduser() if folder else Path() if is_path else shipped_configs()
    if file := _file_named(directory / path):
        return file.absolute()
    names = sorted(each.stem for suffix in SUFFIXES for each in directory.glob(f"*{suffix}"))
    hint = suggestion(name, names) or f" It has: {', '.join(names) or 'no .yaml file'}."
    raise UserError(f"There is no config '{name}' in {directory.absolute()}.{hint}")


def config_options(file: Path) -> list[str]:
    """The words that choose this file, from any working directory."""
    folder = [] if file.parent == shipped_configs() else [f"--config-path={file.parent}"]
    return [*folder, f"--config-name={file.name.removesuffix('.yaml')}"]


def read_yaml(file: Path) -> dict[str, Any]:
    """With a `Word` for each scalar that has no quotes, and could be other than text."""
    try:
        if file.stat().st_size > limits.MOST_BYTES:
            raise UserError(f"{file} is larger than {limits.MOST_BYTES:,} bytes, the limit.")
        text = file.read_text("utf-8-sig")
        limits.check_yaml(str(file), text)
        values = yaml.load(text, _Loader)
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, OSError, ValueError) as error:
        cause = " ".join(str(error).replace(' in "<unicode string>",', " at").split())
        raise UserError(f"Cannot read {file}: {cause}") from error
    if not isinstance(values, dict | None):
        raise UserError(f"{file} must be a mapping, with lines like `key: value`.")
    return values or {}


def composed(file: Path) -> Written:
    """With all that its `defaults` name, beside it or among the shipped recipes."""
    try:
        config = _as_config(file)
        config = _by_hydra(file, config) if _needs_hydra(file, config) else config
    except RecursionError:
        raise UserError(f"{file} includes itself, through its `defaults`.") from None
    except (HydraException, OmegaConfBaseException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {hydra_cause(error)}") from error
    values = dict(map_leaves(_unmarked, OmegaConf.to_container(config, resolve=False)))
    recipes = values.pop(_RECIPES, {})
    if not values:
        raise UserError(f"{file} holds no settings. Add some, or leave out --config-name.")
    own_keys = [key for key in values if recipes.get(key, ...) != values[key]]
    return Written(values, own_keys, file.stem)


def as_written(values: dict[str, Any]) -> str:
    """A file that loads as exactly these flags: all text is quoted, and none is a new reference."""

    class Dumper(yaml.SafeDumper):
        def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
            is_bare = re.fullmatch(r"[a-z_][\w.-]*", value) and word(value) == value
            is_text = tag.endswith(":str")
            return super().represent_scalar(tag, value, '"' if is_text and not is_bare else style)

    inert = escaped(values, references_in(values))
    inert.pop(FROM_ENVIRONMENT, None)
    return yaml.dump(inert, Dumper=Dumper, sort_keys=False, allow_unicode=True)


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = str(super().resolve(kind, value, implicit))
        is_bare = kind is yaml.ScalarNode and implicit[0]
        return "!word" if is_bare and not tag.endswith((":null", ":merge")) else tag

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key in (each for each, _ in node.value if isinstance(each, yaml.ScalarNode)):
            if key.value in seen and key.value != "<<":
                raise ValueError(f"duplicate key {key.value}, in line {key.start_mark.line + 1}")
            seen.add(key.value)
        return {as_key(key): each for key, each in super().construct_mapping(node, deep).items()}


_Loader.add_constructor("!word", lambda _, node: word(node.value, in_file=True))


class _Folder(ConfigSource):
    """Makes Hydra read each file that it composes through `read_yaml`."""

    @staticmethod
    def scheme() -> str:
        return "words"

    def load_config(self, config_path: str) -> ConfigResult:
        if (file := self._file(config_path)) is None:
            raise ConfigLoadError(f"There is no {config_path} in {self.path}")
        header = {"package": _package_of(file)}
        return ConfigResult(self.provider, self.full_path(), _as_config(file), header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        files = Path(self.path, config_path).iterdir()
        return sorted(each.stem for each in files if each.suffix in SUFFIXES)

    def _file(self, config_path: str) -> Path | None:
        return _file_named(Path(self.path, config_path.removesuffix(".yaml")), ".yaml")


def _file_named(path: Path, *first: str) -> Path | None:
    candidates = (Path(f"{path}{suffix}") for suffix in (*first, "", *SUFFIXES))
    return next((each for each in candidates if each.suffix in SUFFIXES and each.is_file()), None)


def _package_of(file: Path) -> str | None:
    header = re.match(r"(?:\s*#\s*@.*)*?\s*#\s*@package +(\S+)", file.read_text("utf-8-sig"))
    return header[1] if header else None


def _as_config(file: Path) -> DictConfig:
    pairs = read_yaml(file).items()
    values = {k: map_leaves(_for_hydra if k in _FOR_HYDRA else _marked, each) for k, each in pairs}
    return OmegaConf.create(
        values | ({_RECIPES: values} if file.parent == shipped_configs() else {})
    )


def _needs_hydra(file: Path, config: DictConfig) -> bool:
    """Hydra is slow, mostly over its own configs, and a sweep loads one file many times."""
    return any(key in _FOR_HYDRA for key in config) or bool(_package_of(file))


def _by_hydra(file: Path, config: DictConfig) -> DictConfig:
    Plugins.instance().register(_Folder)
    ConfigStore.instance().store("_elasticrl_", config, package=_package_of(file))
    folders = ",".join(quoted(f"words://{each}") for each in (file.parent, shipped_configs()))
    with warnings.catch_warnings(action="ignore"), hydra.initialize(version_base=None):
        return hydra.compose("_elasticrl_", [f"hydra.searchpath=[{folders}]"])


def _for_hydra(leaf: Any) -> Any:
    return leaf.text if isinstance(leaf, Word) else leaf


def _marked(leaf: Any) -> Any:
    return _MARK + leaf.text if isinstance(leaf, Word) else leaf


def _unmarked(leaf: Any) -> Any:
    is_marked = isinstance(leaf, str) and leaf.startswith(_MARK)
    return Word(leaf.removeprefix(_MARK), in_file=True) if is_marked else leaf
