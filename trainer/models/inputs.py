"""The sizes and names of a model's inputs and outputs, which its constructor gets, and groups of those inputs."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from trainer.config.tasks import Tasks


def flatten_inputs(embeddings: Tensor, numbers: Tensor) -> Tensor:
    """[batch, fields, dim], [batch, numbers] -> [batch, fields * dim + numbers]"""
    return torch.cat([embeddings.flatten(1), numbers], 1)


def source_feature(name: str) -> str:
    """The feature that a field or a number comes from: `price` for `price[0]`."""
    return name.partition("[")[0]


class ModelInputs:
    """What a model's constructor knows of its inputs and outputs. docs/how-to/own-model.md lists what is public.

    `fields`, `numbers` and `outputs` are counts: of a row's embedding vectors, of its dense values, and of its logits.
    `dim` is the length of an embedding vector, and `width` the length of all inputs once they are flattened.
    """

    def __init__(
        self,
        features: FeatureSet,
        field_names: Sequence[str],
        number_names: Sequence[str],
        dim: int,
        groups: Mapping[str, Sequence[str]],
        tasks: Tasks,
    ) -> None:
        self.feature_set = features
        self.features = features.stored
        """The rows' features by name, without the timelines."""
        self.field_names = field_names
        self.number_names = number_names
        self.fields = len(field_names)
        """How many embedded fields a row has."""
        self.numbers = len(number_names)
        """How many numeric inputs a row has."""
        self.dim = dim
        self.width = self.fields * dim + self.numbers
        self.tasks = dict(tasks.outputs)
        """How many outputs each task has."""
        self.outputs = tasks.width
        """How many outputs the model must give for a row, over all tasks."""
        self.groups = groups
        """The features of each of `model.groups`."""
        self.used_groups: list[str] = []
        """The groups that the model has asked for. Any other name in `groups` is a mistake in the pipeline file."""

    def event_number_count(self, timeline: str) -> int:
        """How many dense values each event of the timeline has."""
        return sum(self.feature_set.features[field].width for field in self.feature_set.timelines[timeline].fields)

    def group_members(self, name: str, default: Collection[str] = ()) -> Collection[str]:
        """Returns the features of `model.groups.<name>`, or else `default`, and marks the group as used."""
        self.used_groups.append(name)
        return self.groups.get(name, default)

    def group(self, name: str, default: Collection[str] = ()) -> "FeatureGroup":
        """Returns a module that picks the features of `model.groups.<name>`.

        If the pipeline has no such group, the module picks the features in `default`, or all features if that is empty.
        """
        group = FeatureGroup(self, self.group_members(name, default or self.features))
        if not group.width:
            raise RecmillError(
                f"model.groups.{name}: all its features have a `since` after these days. Add an earlier feature."
            )
        return group


class FeatureGroup(nn.Module):
    """Picks some features out of a model's inputs. `fields`, `numbers`, `dim` and `width` are as in `ModelInputs`."""

    field_indices: Tensor
    number_indices: Tensor

    def __init__(self, inputs: ModelInputs, features: Collection[str]) -> None:
        super().__init__()
        for buffer, names in (("field_indices", inputs.field_names), ("number_indices", inputs.number_names)):
            indices = [index for index, name in enumerate(names) if source_feature(name) in features]
            self.register_buffer(buffer, torch.tensor(indices, dtype=torch.int64), persistent=False)
        self.fields = len(self.field_indices)
        self.numbers = len(self.number_indices)
        self.dim = inputs.dim
        self.width = self.fields * self.dim + self.numbers
        self._picks_all = (self.fields, self.numbers) == (inputs.fields, inputs.numbers)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, all fields, any], [batch, all numbers] -> [batch, fields, any], [batch, numbers]"""
        if self._picks_all:
            return embeddings, numbers
        return embeddings.index_select(1, self.field_indices), numbers.index_select(1, self.number_indices)

    def flat(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """The group's inputs as [batch, width], without the tables' extra columns such as first-order weights."""
        embeddings, numbers = self(embeddings, numbers)
        return flatten_inputs(embeddings[:, :, : self.dim], numbers)
