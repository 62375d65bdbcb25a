"""hihack's models, under its state-dict names."""

from collections.abc import Mapping

from elasticrl.models.contract import Model
from elasticrl.nethack.models.cleaved import CleavedHierarchicalPolicy
from elasticrl.nethack.models.lstm import CDGPT5, HierarchicalLSTM
from elasticrl.nethack.models.transformer import (
    FlatTransformer,
    HierarchicalTransformerLSTM,
    TransformerLSTM,
)

MODELS: Mapping[str, type[Model]] = {
    "CDGPT5": CDGPT5,
    "HierarchicalLSTM": HierarchicalLSTM,
    "TransformerLSTM": TransformerLSTM,
    "HierarchicalTransformerLSTM": HierarchicalTransformerLSTM,
    "FlatTransformer": FlatTransformer,
    "CleavedHierarchicalPolicy": CleavedHierarchicalPolicy,
}
