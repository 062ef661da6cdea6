"""SASRec (Kang and McAuley, 2018), with HSTU's input and loss. It is HSTU's baseline, and does not look at times."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.batch.uploads import upload
from trainer.models.inputs import ModelInputs
from trainer.models.sequential.next_item import NextItemModel
from trainer.models.sequential.stack import run_layer, run_uncompiled

MIN_BUCKET_LENGTH = 32
"""Sequences are grouped by length in powers of two. All those up to this length form one group."""


class PerSequenceAttention:
    """Causal attention on jagged sequences for a CPU, where padding would cost more than a call for each sequence."""

    def __init__(self, lengths: Tensor) -> None:
        self.lengths = lengths.tolist()

    def __call__(self, qkv: Tensor, dropout: float) -> Tensor:
        """[tokens, 3, heads, head_dim] -> [tokens, heads, head_dim]"""
        attended = [
            scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
            for q, k, v in qkv.permute(1, 2, 0, 3).split(self.lengths, 2)
        ]
        return torch.cat(attended, 1).transpose(0, 1)


class BucketedAttention:
    """Causal attention for a GPU: one padded call for all sequences whose lengths round up to the same power of two.

    The padding repeats a sequence's last token and comes after it, so the causal mask hides it.
    """

    def __init__(self, lengths: Tensor, device: torch.device) -> None:
        starts = lengths.cumsum(0) - lengths
        buckets = lengths.clamp(min=MIN_BUCKET_LENGTH).log2().ceil()
        token_indices = []
        is_token = []
        for bucket in buckets.unique():
            in_bucket = buckets == bucket
            bucket_lengths = lengths[in_bucket, None]
            positions = torch.arange(int(bucket_lengths.max()))
            token_indices.append(starts[in_bucket, None] + torch.minimum(positions, bucket_lengths - 1))
            is_token.append((positions < bucket_lengths).flatten())
        self.shapes = [indices.shape for indices in token_indices]
        """[sequences, padded length] of each bucket."""
        pad_indices = torch.cat([indices.flatten() for indices in token_indices])
        real_entries = torch.cat(is_token).nonzero()[:, 0]
        unpad_indices = torch.empty_like(real_entries).index_copy_(0, pad_indices[real_entries], real_entries)
        self.pad_indices = upload(pad_indices, device)
        self.unpad_indices = upload(unpad_indices, device)

    def __call__(self, qkv: Tensor, dropout: float) -> Tensor:
        """[tokens, 3, heads, head_dim] -> [tokens, heads, head_dim]"""
        buckets = qkv.index_select(0, self.pad_indices).split([shape.numel() for shape in self.shapes])
        attended = []
        for bucket, shape in zip(buckets, self.shapes, strict=True):
            q, k, v = bucket.unflatten(0, shape).permute(2, 0, 3, 1, 4)
            out = scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
            attended.append(out.transpose(1, 2).flatten(0, 1))
        return torch.cat(attended).index_select(0, self.unpad_indices)


class SASRecBlock(nn.Module):
    """Causal self-attention and a feed-forward network. Only the queries read the normalised tokens."""

    def __init__(self, width: int, heads: int, head_dim: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.queries = nn.Linear(width, heads * head_dim)
        self.pairs = nn.Linear(width, 2 * heads * head_dim)  # to keys and values; the name is a stored key
        self.output = nn.Linear(heads * head_dim, width)
        self.norm = nn.LayerNorm(width, 1e-8, elementwise_affine=False)
        self.feed = nn.Sequential(  # the feed-forward network
            nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, width), nn.Dropout(dropout)
        )

    def forward(self, tokens: Tensor, attend: Callable[[Tensor, float], Tensor]) -> Tensor:
        """[tokens, width] -> [tokens, width]"""
        normed = self.norm(tokens)
        qkv = torch.cat([self.queries(normed), self.pairs(tokens)], 1).unflatten(1, (3, self.heads, -1))
        attended = run_uncompiled(attend, qkv, self.dropout if self.training else 0.0)
        tokens = self.norm(normed + self.output(attended.flatten(1)))
        return tokens + self.feed(tokens)


class SASRec(NextItemModel):
    """A stack of causal transformer blocks."""

    class Config(NextItemModel.Config):
        """SASRec (Kang and McAuley, 2018) retrieves a user's next item with a causal transformer.

        It has the same inputs and loss as `hstu`, and is its usual baseline. It uses the order of events but not their
        times. `retrieval.features` must name exactly one timeline. `train.batch_size` counts sequences, and defaults to
        128.

        ```yaml
        features:
          seen: {type: timeline, input: item, by: user, where: click = 1, length: 100}
        catalogue: {item: item}
        retrieval: {user: user, features: [seen]}
        model: {type: sasrec, layers: 2, heads: 2}
        ```
        """

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        head_dim = config.head_dim_for(config.dim)
        self.layers = nn.ModuleList(
            SASRecBlock(config.dim, config.heads, head_dim, config.dropout) for _ in range(config.layers)
        )

    def run_stack(self, tokens: Tensor, lengths: Tensor, timeline: TimelineTensors) -> Tensor:
        """[tokens, dim] -> [rows, dim]"""
        attend = PerSequenceAttention(lengths) if tokens.is_cpu else BucketedAttention(lengths, tokens.device)
        for layer in self.layers:
            tokens = run_layer(layer, tokens, attend, recompute=self.config.recompute)
        output_tokens = lengths.cumsum(0)[timeline.sequence_ids] - 1 - timeline.future_event_counts
        return tokens.index_select(0, upload(output_tokens, tokens.device))
