"""SASRec (Kang and McAuley, 2018), with HSTU's input and loss. It is HSTU's baseline, and does not look at times."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.batch.uploads import upload
from trainer.models.inputs import ModelInputs
from trainer.models.sequential.hstu_layers import run
from trainer.models.sequential.jagged import JaggedConcat
from trainer.models.sequential.next_item import NextItemModel

SHORTEST_GROUP = 32


class PerSequenceAttention:
    """Causal attention for a CPU, where padding would cost more than a call for each sequence does."""

    def __init__(self, lengths: Tensor) -> None:
        self.lengths = lengths.tolist()

    def __call__(self, projected: Tensor, dropout: float) -> Tensor:
        """From Q, K and V [tokens, 3, heads, width] to [tokens, heads, width]."""
        attended = [
            scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
            for q, k, v in projected.permute(1, 2, 0, 3).split(self.lengths, 2)
        ]
        return torch.cat(attended, 1).transpose(0, 1)


class BucketedAttention:
    """The same for a GPU: one call for all sequences whose lengths round up to the same power of two.

    Padding comes after a sequence's tokens, so the causal mask hides it.
    """

    def __init__(self, lengths: Tensor, device: torch.device) -> None:
        starts, groups = lengths.cumsum(0) - lengths, lengths.clamp(min=SHORTEST_GROUP).log2().ceil()
        sources, real = [], []
        for members in (groups == group for group in groups.unique()):
            places, sizes = torch.arange(int(lengths[members].max())), lengths[members, None]
            sources.append(starts[members, None] + torch.minimum(places, sizes - 1))
            real.append((places < sizes).flatten())
        self.shapes = [group.shape for group in sources]
        tokens, kept = torch.cat([group.flatten() for group in sources]), torch.cat(real).nonzero()[:, 0]
        self.padding = upload(tokens, device)
        self.unpadding = upload(torch.empty_like(kept).index_copy_(0, tokens[kept], kept), device)

    def __call__(self, projected: Tensor, dropout: float) -> Tensor:
        groups = projected.index_select(0, self.padding).split([shape.numel() for shape in self.shapes])
        attended = []
        for group, shape in zip(groups, self.shapes, strict=True):
            q, k, v = group.unflatten(0, shape).permute(2, 0, 3, 1, 4)
            out = scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
            attended.append(out.transpose(1, 2).flatten(0, 1))
        return torch.cat(attended).index_select(0, self.unpadding)


class SASRecBlock(nn.Module):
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

    def forward(self, tokens: Tensor, attend: Callable[[Tensor, float], Tensor]) -> Tensor:
        normed = self.before(tokens)
        projected = torch.cat([self.queries(normed), self.pairs(tokens)], 1).unflatten(1, (3, self.heads, -1))
        attended = attend(projected, self.dropout if self.training else 0.0)
        tokens = self.between(normed + self.output(attended.flatten(1)))
        return tokens + self.feed(tokens)


class SASRec(NextItemModel):
    def __init__(self, config: NextItemModel.Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        shape = config.dim, config.heads, config.head_width(config.dim), config.dropout
        self.layers = nn.ModuleList(SASRecBlock(*shape) for _ in range(config.layers))

    def stack(self, tokens: Tensor, weave: JaggedConcat, history: TimelineTensors) -> Tensor:
        attend = (
            PerSequenceAttention(weave.lengths) if tokens.is_cpu else BucketedAttention(weave.lengths, tokens.device)
        )
        for layer in self.layers:
            tokens = run(layer, self.config.recompute, tokens, attend)
        reads = weave.lengths.cumsum(0)[history.sequence_ids] - 1 - history.future_events
        return tokens.index_select(0, upload(reads, tokens.device))
