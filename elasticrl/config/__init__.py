"""A run's settings: the components' dataclasses, filled from YAML and the command line."""

from elasticrl.config.loading import DEFAULT_CONFIG, from_flags, load_config
from elasticrl.config.schema import Config
from elasticrl.config.yaml_files import shipped_configs

__all__ = ["DEFAULT_CONFIG", "Config", "from_flags", "load_config", "shipped_configs"]
