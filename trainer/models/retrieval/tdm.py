"""The Tree-based Deep Model (Zhu et al., 2018): a deep score of a user for each node of a tree over the items.

A node is a positive if the chosen item lies under it. So a beam search need only follow the best nodes of each level.
"""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding

from trainer.models.base import Sizes
from trainer.models.inputs import ModelInputs
from trainer.models.layers.sequence_encoders import masked_softmax
from trainer.models.retrieval.base import ContrastiveBatch, RetrievalModel
from trainer.models.retrieval.item_tree import ItemTree
from trainer.models.retrieval.layers import HistorySplitter


class TDM(RetrievalModel):
    """Scores items and tree nodes alike: each attends to the user's history, and an MLP corrects the dot product."""

    class Config(RetrievalModel.Config):
        """The Tree-based Deep Model (Zhu et al., 2018) retrieves by a beam search down a tree of the items.

        Its score is not limited to a dot product: each node or item attends to the user's history, if there is one, and
        an MLP adds to the result. The loss is a sampled softmax on each level, where the paper has a binary loss.

        ```yaml
        features:
          clicks: {type: history, input: item, by: user, where: click = 1, length: 20}
        catalogue: {item: item, features: [category]}
        retrieval: {user: user, features: [clicks]}
        model: {type: tdm, depth: 5, beam: 16}
        ```
        """

        hidden: Sizes = ()
        """The layer widths of each tower's MLP. If it is empty, the towers are linear."""
        scorer: Sizes = (32,)
        """The layer widths of the MLP that scores a user with a node or an item."""
        depth: int = Field(8, ge=1, le=22)
        """The depth of the binary tree. Choose it so that each of the 2^depth leaves has 10 to 100 items."""
        beam: PositiveInt = 32
        """How many nodes the search keeps on each level. `recmill export` applies a change without training."""
        level_negatives: PositiveInt = 3
        """How many negative nodes each training row is contrasted with on each level."""
        item_negatives: PositiveInt = 24
        """How many of the batch's candidate items each training row is contrasted with."""

    max_scored_pairs = 2**16
    resumable_options = ("beam", "level_negatives", "item_negatives")

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.splitter = HistorySplitter(inputs)
        self.tree = ItemTree(config.depth, config.dim)
        self.user_tower = self.tower(self.splitter.history_width + self.splitter.profile_width)
        self.item_tower = self.tower(self.item_group.width)
        has_history = self.splitter.vector_count > 0
        # Projects a step of the history. The name is a stored key.
        self.step = nn.Linear(self.splitter.history_width, config.dim, bias=False) if has_history else None
        self.scorer = self.mlp(2 * config.dim, *config.scorer, outputs=1)

    def encode_users(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """Returns [batch, 1 + steps, dim]: the user's vector, and then each step of the history. Padding is zeros."""
        if not self.step:
            return self.user_tower(self.user_group.flat(embeddings, numbers))[:, None]
        steps, profile = self.splitter(embeddings, numbers)
        mean_step = steps.sum(1) / steps.ne(0).any(2).sum(1, keepdim=True).clamp(min=1)
        user = self.user_tower(torch.cat([mean_step, profile], 1))[:, None]
        return torch.cat([user, self.step(steps)], 1)

    def encode_items(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """Returns [batch, dim]."""
        return self.item_tower(self.item_group.flat(embeddings, numbers))

    def score_pairs(self, users: Tensor, items: Tensor) -> Tensor:
        """Users [batch, 1 + steps, dim], items or nodes [batch, n, dim] -> [batch, n]"""
        user, steps = users[:, :1], users[:, 1:]
        if self.step:
            user = user + masked_softmax(items @ steps.mT, steps.ne(0).any(2)[:, None]) @ steps
        products = user * items
        return products.sum(2) + self.scorer(torch.cat([products, items], 2).flatten(0, 1)).view(products.shape[:2])

    def loss(self, embeddings: Tensor, numbers: Tensor, batch: ContrastiveBatch) -> Tensor:
        """[users]: a softmax loss over sampled items, plus a softmax loss over sampled nodes, averaged over levels."""
        users, items = self.encode_batch(embeddings, numbers, batch)
        negatives = torch.randint(len(items), (len(users), self.config.item_negatives), device=users.device)
        candidates = torch.cat([batch.targets[:, None], negatives], 1)
        logits = self.score_pairs(users, embedding(candidates, items)).float() + batch.offsets().gather(1, candidates)
        item_loss = _sampled_softmax_loss(logits, candidates)

        nodes = self.tree.sample_nodes(batch.keys[batch.targets], self.config.level_negatives)
        logits = self.score_pairs(users, self.tree.nodes(nodes.flatten(1))).float().view(nodes.shape)
        level_losses = _sampled_softmax_loss(logits.flatten(0, 1), nodes.flatten(0, 1)).view(nodes.shape[:2])
        return item_loss + level_losses.mean(1)


def _sampled_softmax_loss(logits: Tensor, ids: Tensor) -> Tensor:
    """Logits and ids [rows, n] -> [rows]. Column 0 is the positive. A negative with the positive's id is ignored."""
    accidental_hits = (ids == ids[:, :1]) & (torch.arange(ids.shape[1], device=ids.device) > 0)
    return cross_entropy(logits.masked_fill(accidental_hits, -torch.inf), ids.new_zeros(len(ids)), reduction="none")
