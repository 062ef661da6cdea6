"""Deep Bayesian multi-target learning (Wang et al., 2019): a task also sees the tasks that it follows from."""

import torch
from torch import Tensor, nn

from features.runtime.sections import Names
from trainer.models.base import Sizes
from trainer.models.inputs import ModelInputs
from trainer.models.multitask.base import BranchedModel, earlier_tasks
from trainer.models.multitask.layers import TaskTowers


class DBMTL(BranchedModel):
    class Config(BranchedModel.Config):
        relations: dict[str, Names] | None = None
        relation_hidden: Sizes = (32,)

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.sources = earlier_tasks(config.relations, inputs, "relations")
        self.relations, widths = nn.ModuleList(), list[int]()
        for sources in self.sources:
            width = self.width + sum(widths[each] for each in sources)
            self.relations.append(layers := self.mlp(width, *(config.relation_hidden if sources else ())))
            widths.append(layers.width)
        self.heads = TaskTowers(map(nn.Linear, widths, inputs.tasks.values()))

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        related: list[Tensor] = []
        for own, sources, layers in zip(self.branches(embeddings, numbers), self.sources, self.relations, strict=True):
            related.append(layers(torch.cat([own, *(related[each] for each in sources)], 1)))
        return self.heads(related)
