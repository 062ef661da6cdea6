"""The Tree-based Deep Model (Zhu et al., 2018): a deep score of a user for each node of a tree over the items.

A node is a positive if the chosen item lies under it. So a search need only follow the best nodes of each level.
"""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding

from trainer.models.base import Sizes
from trainer.models.inputs import ModelInputs
from trainer.models.layers.sequence_encoders import masked_softmax
from trainer.models.retrieval.base import ContrastiveBatch, HistorySplitter, RetrievalModel
from trainer.models.retrieval.item_tree import ItemTree


class TDM(RetrievalModel):
    class Config(RetrievalModel.Config):
        hidden: Sizes = ()
        scorer: Sizes = (32,)
        depth: int = Field(8, ge=1, le=22)
        beam: PositiveInt = 32
        level_negatives: PositiveInt = 3
        item_negatives: PositiveInt = 24

    pairs_at_a_time = 2**16
    free_options = ("beam", "level_negatives", "item_negatives")

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.parts, self.tree = HistorySplitter(inputs), ItemTree(config.depth, config.dim)
        self.user_tower, self.item_tower = self.tower(self.parts.width + self.parts.rest), self.tower(self.item.width)
        self.step = nn.Linear(self.parts.width, config.dim, bias=False) if self.parts.vectors else None
        self.scorer = self.mlp(2 * config.dim, *config.scorer, outputs=1)

    def users(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """The user's own vector, and then each step of the history. One that is not there is all zeros."""
        if not self.step:
            return self.user_tower(self.user.flat(embeddings, numbers))[:, None]
        steps, profile = self.parts(embeddings, numbers)
        mean = steps.sum(1) / steps.ne(0).any(2).sum(1, keepdim=True).clamp(min=1)
        return torch.cat([self.user_tower(torch.cat([mean, profile], 1))[:, None], self.step(steps)], 1)

    def items(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.item_tower(self.item.flat(embeddings, numbers))

    def paired(self, users: Tensor, items: Tensor) -> Tensor:
        """Of items and of nodes alike. Each attends to the history in its own way."""
        user, steps = users[:, :1], users[:, 1:]
        if self.step:
            user = user + masked_softmax(items @ steps.mT, steps.ne(0).any(2)[:, None]) @ steps
        match = user * items
        return match.sum(2) + self.scorer(torch.cat([match, items], 2).flatten(0, 1)).view(match.shape[:2])

    def loss(self, embeddings: Tensor, numbers: Tensor, contrast: ContrastiveBatch) -> Tensor:
        """A softmax over each level's drawn nodes, and one over some of the batch's candidates."""
        users, items = self.both(embeddings, numbers, contrast)
        targets, config = contrast.targets[:, None], self.config
        drawn = torch.randint(len(items), (len(users), config.item_negatives), device=users.device)
        chosen = torch.cat([targets, drawn], 1)
        logits = self.paired(users, embedding(chosen, items)).float() + contrast.offsets().gather(1, chosen)
        of_items = _against_the_first(logits, chosen)

        nodes = self.tree.paths(contrast.keys[contrast.targets], config.level_negatives)
        logits = self.paired(users, self.tree.nodes(nodes.flatten(1))).float().view(nodes.shape)
        of_levels = _against_the_first(logits.flatten(0, 1), nodes.flatten(0, 1)).view(nodes.shape[:2])
        return of_items + of_levels.mean(1)


def _against_the_first(logits: Tensor, drawn: Tensor) -> Tensor:
    """The first is the positive. A negative that happens to be the same does not count."""
    hits = (drawn == drawn[:, :1]) & (torch.arange(drawn.shape[1], device=drawn.device) > 0)
    return cross_entropy(logits.masked_fill(hits, -torch.inf), drawn.new_zeros(len(drawn)), reduction="none")
