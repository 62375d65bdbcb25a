"""A run's settings for people to read: its components' come first."""

import inspect
import json
import re
import textwrap

from omegaconf import OmegaConf

from elasticrl.config.schema import Config
from elasticrl.envs.config import EnvConfig
from elasticrl.settings import own_fields


def keys_in_use(config: Config) -> list[str]:
    """Its components' keys, and then the trainer's."""
    keys, read = ["env", "model", "algorithm", "addons"], config.keys_read()
    keys += [field.name for settings in type(config).__mro__ for field in own_fields(settings)]
    return [key for key in dict.fromkeys(keys) if key in read]


def as_yaml(config: Config) -> str:
    flags = config.to_flags()
    return OmegaConf.to_yaml({key: flags[key] for key in keys_in_use(config)})


def as_help(config: Config) -> str:
    flags = config.to_flags()
    meanings: dict[str, str] = {}
    for settings in reversed(type(config).__mro__[:-1]):
        meanings |= comments_of(settings)
    meanings |= {f"env.{key}": text for key, text in comments_of(EnvConfig).items()}
    used = {f"env.{key}": value for key, value in flags["env"].items()}
    used |= {key: flags[key] for key in keys_in_use(config) if key != "env"}
    lines = ["settings that this run uses:"]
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
