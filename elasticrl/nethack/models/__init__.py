"""hihack's models, under its state-dict names."""

from collections.abc import Mapping

from elasticrl.models.contract import Model
from elasticrl.nethack.models.lstm import CDGPT5

MODELS: Mapping[str, type[Model]] = {model.__name__: model for model in (CDGPT5,)}
