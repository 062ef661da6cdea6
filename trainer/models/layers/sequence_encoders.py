"""Encoders of a sequence. Each takes steps [batch, length, width], the newest first, which of them are there
[batch, length], and a query [batch, width]. It gives [batch, vectors, width], and zeros for an empty sequence."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, scaled_dot_product_attention

from trainer.config.sections.model import Encoder
from trainer.models.layers.mlp import Mlp


def masked_softmax(scores: Tensor, present: Tensor) -> Tensor:
    return scores.masked_fill(~present, torch.finfo(scores.dtype).min).softmax(-1) * present


def mean_among(steps: Tensor, present: Tensor) -> Tensor:
    return (present / present.sum(1, keepdim=True).clamp(min=1))[:, None] @ steps


class Pooling(nn.Module):
    vectors = 1

    def __init__(self, spec: Encoder, length: int, width: int) -> None:
        super().__init__()
        self.combiner = spec.combiner

    def forward(self, steps: Tensor, present: Tensor, query: Tensor) -> Tensor:
        if self.combiner == "max":
            highest = steps.masked_fill(~present[..., None], torch.finfo(steps.dtype).min).amax(1, keepdim=True)
            return highest * present[:, :1, None]
        return mean_among(steps, present) if self.combiner == "mean" else present.to(steps.dtype)[:, None] @ steps


class Dot(nn.Module):
    """Attention by each step's dot product with the query."""

    vectors = 1

    def __init__(self, spec: Encoder, length: int, width: int) -> None:
        super().__init__()

    def forward(self, steps: Tensor, present: Tensor, query: Tensor) -> Tensor:
        return masked_softmax(query[:, None] @ steps.mT, present[:, None]) @ steps


class Din(nn.Module):
    """The activation unit of Zhou et al. (2018): an MLP weighs each step against the query.

    With several windows, each run of steps gives a vector of its own, so that recent interests stay apart from old.
    """

    windows: Tensor

    def __init__(self, spec: Encoder, length: int, width: int) -> None:
        super().__init__()
        # Not Dice: its statistics would count the steps that are only padding.
        self.unit, self.softmax = Mlp(3 * width, *spec.hidden, outputs=1, activation="prelu"), spec.softmax
        given = accumulate(spec.windows) if spec.windows else (length // 10, length // 2)
        edges = sorted({0, *(given if spec.type == "multi_window_din" else ()), length})
        places, self.vectors = torch.arange(length), len(edges) - 1
        windows = [(places >= start) & (places < stop) for start, stop in pairwise(edges)]
        self.register_buffer("windows", torch.stack(windows), persistent=False)

    def forward(self, steps: Tensor, present: Tensor, query: Tensor) -> Tensor:
        # The usual fourth input, their difference, is one that the first layer can make itself.
        pairs = torch.cat([steps, query[:, None].expand_as(steps), steps * query[:, None]], 2)
        scores, among = self.unit(pairs.flatten(0, 1)).view(-1, 1, steps.shape[1]), present[:, None] & self.windows
        return (masked_softmax(scores, among) if self.softmax else scores * among) @ steps


class SelfAttention(nn.Module):
    """One residual layer of multi-head attention among the steps, with learnt positions, and then their mean."""

    vectors = 1

    def __init__(self, spec: Encoder, length: int, width: int) -> None:
        super().__init__()
        self.heads, inner = spec.heads, -(-width // spec.heads) * spec.heads
        self.positions = nn.Parameter(torch.randn(length, width) * 0.01)
        self.norm, self.inward = nn.LayerNorm(width), nn.Linear(width, 3 * inner)
        self.outward = nn.Linear(inner, width)

    def forward(self, steps: Tensor, present: Tensor, query: Tensor) -> Tensor:
        inner = self.inward(self.norm(steps + self.positions)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = inner.permute(2, 0, 3, 1, 4).unbind()
        seen = present | ~present[:, :1]  # with no step to look at, the softmax would divide by zero
        attended = scaled_dot_product_attention(queries, keys, values, attn_mask=seen[:, None, None])
        return mean_among(steps + self.outward(attended.transpose(1, 2).flatten(2)), present)


class CapsuleRouting(nn.Module):
    """The behaviour-to-interest routing of Li et al. (2019). n steps fill log2(n) interests, or at least one."""

    first_logits: Tensor
    AGREEMENT = 5
    """Steps agree with interests by their cosine times this. New vectors' plain products are too small to route by."""

    def __init__(self, spec: Encoder, length: int, width: int) -> None:
        super().__init__()
        self.vectors, self.iterations, self.bilinear = spec.interests, spec.iterations, nn.Parameter(torch.eye(width))
        # The paper draws these anew for each row. Fixed, they give a user the same answer every time.
        self.register_buffer("first_logits", torch.randn(spec.interests, length))

    def forward(self, steps: Tensor, present: Tensor, query: Tensor) -> Tensor:
        most = present.sum(1, keepdim=True).clamp(min=2)
        used = (2 ** torch.arange(1, self.vectors + 1, device=steps.device, dtype=torch.float32) <= most)[..., None]
        mapped, logits = steps @ self.bilinear, self.first_logits.expand(steps.shape[0], -1, -1)
        fixed = mapped.detach()

        def shares(logits: Tensor) -> Tensor:
            return masked_softmax(logits.mT, used.mT).mT * present[:, None]

        directions = normalize(fixed, dim=2).mT * self.AGREEMENT
        for _ in range(self.iterations - 1):
            logits = logits + normalize(shares(logits) @ fixed, dim=2) @ directions
        interests = shares(logits) @ mapped
        squares = interests.square().sum(2, keepdim=True)
        return interests * (squares + 1e-12).sqrt() / (1 + squares)


class Steps(nn.Module):
    """Leaves the steps as they are, for a model that reads them itself."""

    def __init__(self, spec: Encoder, length: int, width: int) -> None:
        super().__init__()
        self.vectors = length

    def forward(self, steps: Tensor, present: Tensor, query: Tensor) -> Tensor:
        return steps


ENCODERS: dict[str, type[Pooling | Dot | Din | SelfAttention | CapsuleRouting | Steps]] = {
    "pooling": Pooling,
    "dot": Dot,
    "din": Din,
    "multi_window_din": Din,
    "self_attention": SelfAttention,
    "capsules": CapsuleRouting,
    "steps": Steps,
}
