"""A run's settings for people to read: those that it uses come first."""

import dataclasses
import inspect
import json
import re
import textwrap

from omegaconf import OmegaConf

from elasticrl.config.schema import CORE, Config, settings_of
from elasticrl.envs.config import EnvConfig
from elasticrl.errors import UserError
from elasticrl.privacy import FROM_ENVIRONMENT


def keys_in_use(config: Config) -> list[str]:
    """Its components' keys, and then the trainer's."""
    keys = ["env", "model", "algorithm", "addons"]
    for settings in (*filter(None, map(settings_of, _components(config))), *CORE):
        keys += [field.name for field in dataclasses.fields(settings)]
    return list(dict.fromkeys(keys))


def as_yaml(config: Config) -> str:
    flags = config.to_flags()
    flags.pop(FROM_ENVIRONMENT, None)
    used = {key: flags.pop(key) for key in keys_in_use(config)}
    rest = "\n# For components that this run does not use.\n"
    return OmegaConf.to_yaml(used) + rest + OmegaConf.to_yaml(flags)


def as_help(config: Config) -> str:
    flags = config.to_flags()
    meanings: dict[str, str] = {}
    for settings in reversed(type(config).__mro__[:-1]):
        meanings |= comments_of(settings)
    meanings |= {f"env.{key}": text for key, text in comments_of(EnvConfig).items()}
    used = {f"env.{key}": value for key, value in flags["env"].items()}
    used |= {key: flags[key] for key in keys_in_use(config) if key != "env"}
    lines = ["settings that this run uses (--cfg shows the others too):"]
    for key, value in used.items():
        lines.append(f"  {key}={value if isinstance(value, str) else json.dumps(value)}")
        lines += textwrap.wrap(
            meanings.get(key, ""), 100, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines)


def comments_of(settings: type) -> dict[str, str]:
    """The `#:` comment above each of the class's own fields, where its source is at hand."""
    try:
        source = inspect.getsource(settings)
    except (OSError, TypeError):
        return {}
    found = re.findall(r"((?:^ +#:.*\n)+)^ +(\w+): ", source, re.MULTILINE)
    return {key: " ".join(comment.replace("#:", "").split()) for comment, key in found}


def _components(config: Config) -> list[object]:
    found = [config.model_builder()]
    found += [config.component(kind, name) for kind, name in config.learning_components()]
    try:
        return [config.component("environments", config.env.name), *found]
    except UserError:  # a Gymnasium id
        return found
