"""PEPNet (Chang et al., 2023): a row's domain scales its embeddings, and its ids scale every layer of each tower."""

from itertools import pairwise

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from trainer.models.base import RankingModel, Sizes
from trainer.models.inputs import ModelInputs, flatten_inputs
from trainer.models.layers.mlp import Mlp
from trainer.models.multitask.layers import TaskTowers

FEW_IDS = 100


class GateUnit(nn.Module):
    """Factors from 0 to 2. No gradient goes back through `values`, so a gate does not reshape what it scales."""

    def __init__(self, width: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.layers = Mlp(width, hidden, outputs=outputs)

    def forward(self, prior: Tensor, values: Tensor) -> Tensor:
        return 2 * self.layers(torch.cat([prior, values.detach()], 1)).sigmoid()


class PEPNet(RankingModel):
    class Config(RankingModel.Config):
        hidden: Sizes = Field((64, 32), min_length=1)
        gate_hidden: PositiveInt = 32

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        heights = {
            name: own.table_rows for name, own in inputs.features.items() if own.table_rows and not own.is_sequence
        }
        self.domain = inputs.group("domain", [name for name, rows in heights.items() if rows <= FEW_IDS])
        self.prior = inputs.group("prior", [name for name, rows in heights.items() if rows > FEW_IDS])
        sizes, tasks = (inputs.width, *config.hidden), len(inputs.tasks)
        self.embedding_gate = GateUnit(self.domain.width + inputs.width, config.gate_hidden, inputs.width)
        self.layer_gates = nn.ModuleList(
            GateUnit(self.prior.width + inputs.width, config.gate_hidden, tasks * width) for width in config.hidden
        )
        self.layers = nn.ModuleList(nn.ModuleList(self.mlp(*pair) for _ in range(tasks)) for pair in pairwise(sizes))
        self.heads = TaskTowers(nn.Linear(sizes[-1], own) for own in inputs.tasks.values())

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        shared, prior = flatten_inputs(embeddings, numbers), self.prior.flat(embeddings, numbers)
        shared = shared * self.embedding_gate(self.domain.flat(embeddings, numbers), shared)
        towers = [shared] * len(self.heads)
        for gate, layers in zip(self.layer_gates, self.layers, strict=True):
            factors = gate(prior, shared).chunk(len(towers), 1)
            towers = [
                own * layer(values) for own, layer, values in zip(factors, layers.children(), towers, strict=True)
            ]
        return self.heads(towers)
