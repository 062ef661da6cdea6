"""MultiTower, as in Alibaba's EasyRec: an MLP for each group of features, and one over all their outputs."""

import torch
from torch import Tensor, nn

from trainer.models.base import RankingModel, Sizes
from trainer.models.inputs import ModelInputs, flatten_inputs


class MultiTower(RankingModel):
    class Config(RankingModel.Config):
        tower: Sizes = (64,)

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        # The features that no group names have a tower for each kind.
        kinds: dict[str, list[str]] = {}
        for name, feature in inputs.features.items():
            if not any(name in own for own in inputs.groups.values()):
                kind = "sequences" if feature.is_sequence else "numbers" if feature.width else "ids"
                kinds.setdefault(f"other {kind}", []).append(name)
        groups = [inputs.group(name, kinds.get(name, ())) for name in (*inputs.groups, *kinds)]
        towers = [self.mlp(group.width, *config.tower) for group in groups]
        self.groups, self.towers = nn.ModuleList(groups), nn.ModuleList(towers)
        self.top = self.mlp(sum(tower.width for tower in towers), *config.hidden, outputs=inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        parts = [
            tower(flatten_inputs(*group(embeddings, numbers)))
            for group, tower in zip(self.groups, self.towers, strict=True)
        ]
        return self.top(torch.cat(parts, 1))
