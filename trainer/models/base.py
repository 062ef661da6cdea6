"""What a model is given, and what it gives."""

import pkgutil
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import Tensor, nn

from features.errors import RecmillError
from features.feature_set import FeatureSet
from features.settings import Section
from trainer.models import MODEL_TYPES


@dataclass(frozen=True)
class Inputs:
    fields: int
    """Features that have an embedding table."""
    numbers: int


class RankingModel(nn.Module):
    """The dense part of a model. The tables are outside it: sharded in training, plain in scoring."""

    class Config(Section):
        embedding_dim: int = Field(16, gt=0, le=1024, multiple_of=4)  # fbgemm's kernels want a multiple of 4

    def __init__(self, config: Any, inputs: Inputs) -> None:
        super().__init__()
        self.config = config
        self.table_dim: int = config.embedding_dim

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """From summed embeddings [batch, fields, table_dim] and numbers [batch, numbers] to logits [batch]."""
        raise NotImplementedError

    def input_columns(self, fields: Sequence[str], numbers: Sequence[str]) -> dict[str, Sequence[Hashable]]:
        """For each weight that reads the inputs, what each of its columns would stand for, given these inputs' names.

        Fine-tuning with other features keeps the columns that both models have.
        """
        return {}


def input_names(features: FeatureSet) -> tuple[list[str], list[str]]:
    """The embedded fields and the numbers, in the order in which a model gets them."""
    fields = [name for names in features.tables.values() for name in names]
    return fields, [f"{name}[{n}]" for name, feature in features.stored.items() for n in range(feature.width)]


def build_model(kind: str, options: Mapping[str, Any], features: FeatureSet, file: Path | None = None) -> RankingModel:
    inputs = Inputs(*map(len, input_names(features)))
    if not inputs.fields:
        raise RecmillError(
            "A model needs a feature with an embedding: an id, a combo, or a raw feature with boundaries."
        )
    model_class: type[RankingModel] = pkgutil.resolve_name(MODEL_TYPES[kind])
    return model_class(model_class.Config.parse(options, file, under="model"), inputs)
