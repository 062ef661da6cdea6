"""PEPNet (Chang et al., 2023): a row's domain scales its embeddings, and its ids scale every layer of each tower."""

from itertools import pairwise

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from trainer.models.base import DenseModel, Sizes
from trainer.models.inputs import ModelInputs, flatten_inputs
from trainer.models.layers.mlp import Mlp
from trainer.models.multitask.layers import TaskTowers

MAX_DOMAIN_IDS = 100
"""By default, an id feature whose table has at most this many rows is in the group `domain`, and others in `prior`."""


class GateUnit(nn.Module):
    """The paper's Gate NU: an MLP that gives factors from 0 to 2."""

    def __init__(self, width: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.layers = Mlp(width, hidden, outputs=outputs)

    def forward(self, prior: Tensor, x: Tensor) -> Tensor:
        """[batch, n], [batch, width - n] -> [batch, outputs]. `x` is detached, so the gate does not train it."""
        return 2 * self.layers(torch.cat([prior, x.detach()], 1)).sigmoid()


class PEPNet(DenseModel):
    """EPNet gates the inputs by the group `domain`. PPNet gates each layer of the towers by the group `prior`."""

    class Config(DenseModel.Config):
        """PEPNet (Chang et al., 2023) uses gates to adapt a multi-task model to each domain, user and item.

        The feature group `domain` scales the embeddings, and the group `prior` scales every layer of each task's tower.
        By default `domain` has the id features whose tables have at most 100 rows, and `prior` has the other id
        features. Neither default includes sequences, and a group that would be empty has all features.

        ```yaml
        model:
          type: pepnet
          groups: {domain: [device], prior: [user, item]}
        ```
        """

        hidden: Sizes = Field((64, 32), min_length=1)
        """The layer widths of each task's tower."""
        gate_hidden: PositiveInt = 32
        """The width of the hidden layer in each gate."""

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        table_sizes = {
            name: feature.table_rows
            for name, feature in inputs.features.items()
            if feature.table_rows and not feature.is_sequence
        }
        self.domain_group = inputs.group(
            "domain", [name for name in table_sizes if table_sizes[name] <= MAX_DOMAIN_IDS]
        )
        self.prior_group = inputs.group("prior", [name for name in table_sizes if table_sizes[name] > MAX_DOMAIN_IDS])
        task_count = len(inputs.tasks)
        self.embedding_gate = GateUnit(self.domain_group.width + inputs.width, config.gate_hidden, inputs.width)
        self.layer_gates = nn.ModuleList(
            GateUnit(self.prior_group.width + inputs.width, config.gate_hidden, task_count * width)
            for width in config.hidden
        )
        self.layers = nn.ModuleList(  # by depth, and then by task
            nn.ModuleList(self.mlp(input_width, width) for _ in range(task_count))
            for input_width, width in pairwise((inputs.width, *config.hidden))
        )
        self.heads = TaskTowers(nn.Linear(config.hidden[-1], count) for count in inputs.tasks.values())

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """[batch, fields, dim], [batch, numbers] -> [batch, outputs]"""
        shared = flatten_inputs(embeddings, numbers)
        prior = self.prior_group.flat(embeddings, numbers)
        shared = shared * self.embedding_gate(self.domain_group.flat(embeddings, numbers), shared)
        hidden = [shared] * len(self.heads)
        for gate, task_layers in zip(self.layer_gates, self.layers, strict=True):
            factors = gate(prior, shared).chunk(len(hidden), 1)
            for task, layer in enumerate(task_layers.children()):
                hidden[task] = factors[task] * layer(hidden[task])
        return self.heads(hidden)
