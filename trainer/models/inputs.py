"""What a model is told of its inputs and outputs when it is made."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from trainer.config.tasks import Tasks


def flatten_inputs(embeddings: Tensor, numbers: Tensor) -> Tensor:
    """[batch, fields * dim + numbers]"""
    return torch.cat([embeddings.flatten(1), numbers], 1)


def source_feature(name: str) -> str:
    """Of a field or a number, such as `price[0]`."""
    return name.partition("[")[0]


class FeatureGroup(nn.Module):
    """Picks some features out of the embeddings and the numbers."""

    field_places: Tensor
    number_places: Tensor

    def __init__(self, inputs: "ModelInputs", features: Collection[str]) -> None:
        super().__init__()
        for key, names in (("field_places", inputs.field_names), ("number_places", inputs.number_names)):
            places = [place for place, name in enumerate(names) if source_feature(name) in features]
            self.register_buffer(key, torch.tensor(places, dtype=torch.int64), persistent=False)
        self.fields, self.numbers, self.dim = len(self.field_places), len(self.number_places), inputs.dim
        self.width = self.fields * self.dim + self.numbers
        self.whole = (self.fields, self.numbers) == (inputs.fields, inputs.numbers)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        if self.whole:
            return embeddings, numbers
        return embeddings.index_select(1, self.field_places), numbers.index_select(1, self.number_places)

    def flat(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """[batch, width], without any first-order weights."""
        embeddings, numbers = self(embeddings, numbers)
        return flatten_inputs(embeddings[:, :, : self.dim], numbers)


class ModelInputs:
    """docs/own-model.md lists what of this is public."""

    def __init__(
        self,
        features: FeatureSet,
        field_names: Sequence[str],
        number_names: Sequence[str],
        dim: int,
        groups: Mapping[str, Sequence[str]],
        tasks: Tasks,
    ) -> None:
        self.features, self.field_names, self.number_names = features.stored, field_names, number_names
        self.fields, self.numbers, self.dim = len(field_names), len(number_names), dim
        self.width, self.groups = self.fields * dim + self.numbers, groups
        self.tasks, self.outputs = dict(tasks.outputs), tasks.width
        self.asked: list[str] = []
        """The groups that the model reads."""
        self.all_features = features

    def timeline_numbers(self, name: str) -> int:
        """How many each of its events has."""
        return sum(self.all_features.features[field].width for field in self.all_features.timelines[name].fields)

    def group(self, name: str, default: Collection[str] = ()) -> FeatureGroup:
        """The features of `model.groups.<name>`; or else the default, if it has any; or else all."""
        self.asked.append(name)
        group = FeatureGroup(self, self.groups.get(name, default or self.features))
        if not group.width:
            raise RecmillError(f"model.groups.{name}: none of its features has begun on these days.")
        return group
