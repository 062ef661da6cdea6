"""Layers that retrieval models share: a tower, and a module that separates a user's history from the profile."""

from collections import Counter

from torch import Tensor, nn

from trainer.models.inputs import FeatureGroup, ModelInputs, source_feature
from trainer.models.layers.mlp import Mlp


class ResidualTower(nn.Module):
    """A linear layer plus an MLP that starts at zero, so that at first it learns as fast as a matrix factorisation."""

    def __init__(self, width: int, deep: Mlp | None, dim: int) -> None:
        super().__init__()
        self.straight = nn.Linear(width, dim)  # the linear path; the name is a stored key
        self.deep = deep
        nn.init.orthogonal_(self.straight.weight)
        nn.init.normal_(self.straight.bias, std=0.01)  # an all-zero input must give a non-zero vector too
        if deep:
            for parameter in deep[-1].parameters():
                nn.init.zeros_(parameter)

    def forward(self, inputs: Tensor) -> Tensor:
        """[..., width] -> [..., dim]"""
        if not self.deep:
            return self.straight(inputs)
        return self.straight(inputs) + self.deep(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])


class HistorySplitter(nn.Module):
    """Splits the user's features into the history and the profile.

    The history is the user's first sequence of ids, together with every other sequence that the input encoder turns
    into the same number of vectors. `vector_count` is that number, or 0 if the user has no sequence of ids.
    """

    def __init__(self, inputs: ModelInputs) -> None:
        super().__init__()
        user_features = inputs.groups["user"]
        field_counts = Counter(map(source_feature, inputs.field_names))
        sequences = [name for name in user_features if inputs.features[name].stepped and name in field_counts]
        self.vector_count = field_counts[sequences[0]] if sequences else 0
        self.history_features = [name for name in sequences if field_counts[name] == self.vector_count]
        self.history_group = FeatureGroup(inputs, self.history_features)
        self.profile_group = FeatureGroup(inputs, [name for name in user_features if name not in self.history_features])
        self.history_width = len(self.history_features) * inputs.dim
        self.profile_width = self.profile_group.width

    def forward(self, embeddings: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, fields, dim], [batch, numbers] -> [batch, vector_count, history_width], [batch, profile_width]"""
        history, _ = self.history_group(embeddings, numbers)
        by_feature = history.unflatten(1, (len(self.history_features), self.vector_count))
        return by_feature.transpose(1, 2).flatten(2), self.profile_group.flat(embeddings, numbers)
