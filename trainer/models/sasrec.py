"""SASRec (Kang and McAuley, 2018), with HSTU's input and loss. It is HSTU's baseline, and does not look at times."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from trainer.layers.transducers import run
from trainer.models.inputs import Inputs
from trainer.models.next_item import NextItem
from trainer.timelines.history import History, Weave


class Block(nn.Module):
    def __init__(self, width: int, heads: int, head_dim: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout, inner = heads, dropout, heads * head_dim
        self.queries, self.pairs, self.output = (
            nn.Linear(width, inner),
            nn.Linear(width, 2 * inner),
            nn.Linear(inner, width),
        )
        self.before, self.between = (nn.LayerNorm(width, 1e-8, elementwise_affine=False) for _ in range(2))
        self.feed = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, width), nn.Dropout(dropout)
        )

    def forward(self, tokens: Tensor, lengths: list[int]) -> Tensor:
        normed = self.before(tokens)
        projected = torch.cat([self.queries(normed), self.pairs(tokens)], 1).unflatten(1, (3, self.heads, -1))
        attended = [
            scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=True)
            for q, k, v in projected.permute(1, 2, 0, 3).split(lengths, 2)
        ]
        tokens = self.between(normed + self.output(torch.cat(attended, 1).transpose(0, 1).flatten(1)))
        return tokens + self.feed(tokens)


class SASRec(NextItem):
    def __init__(self, config: NextItem.Config, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        shape = config.dim, config.heads, config.head_width(config.dim), config.dropout
        self.layers = nn.ModuleList(Block(*shape) for _ in range(config.layers))

    def stack(self, tokens: Tensor, weave: Weave, history: History) -> Tensor:
        for layer in self.layers:
            tokens = run(layer, self.config.recompute, tokens, weave.lengths.tolist())
        return tokens.index_select(0, (weave.lengths.cumsum(0)[history.owners] - 1 - history.unseen).to(tokens.device))
