"""RQ-VAE: an autoencoder whose latent vector is the sum of one code from each level."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config.sections.semantic_ids import VaeSpec

SINKHORN_ROUNDS, SINKHORN_TEMPERATURE = 10, 0.05


@dataclass(frozen=True)
class Quantized:
    latent: Tensor
    """[batch, latent_dim], with the estimator's gradient."""
    loss: Tensor
    """Draws codes to their vectors, and by `commitment` vectors to their codes."""
    codes: list[Tensor]
    residuals: list[Tensor]
    """What each level was given."""


class RqVae(nn.Module):
    def __init__(self, dim: int, sizes: Sequence[int], spec: VaeSpec) -> None:
        super().__init__()
        self.spec, widths = spec, [dim, *spec.hidden, spec.latent_dim]
        self.encoder, self.decoder = _mlp(widths), _mlp(widths[::-1])
        self.codebooks = nn.ParameterList(torch.zeros(size, spec.latent_dim) for size in sizes)

    def quantize(self, latent: Tensor) -> Quantized:
        spec, residual, loss, total = self.spec, latent, latent.new_zeros(()), torch.zeros_like(latent)
        codes, residuals = [], []
        for codebook in self.codebooks:
            if spec.estimator == "gumbel":
                weights = F.gumbel_softmax(_closeness(residual, codebook) / spec.temperature, hard=True)
                chosen, total = weights.argmax(dim=1), total + weights @ codebook
            else:
                closeness = _closeness(residual.detach(), codebook.detach())
                chosen = (balanced(closeness) if spec.balance else closeness).argmax(dim=1)
                total = total + codebook.detach()[chosen]
            code = F.embedding(chosen, codebook)
            loss = loss + F.mse_loss(code, residual.detach()) + spec.commitment * F.mse_loss(residual, code.detach())
            codes.append(chosen)
            residuals.append(residual.detach())
            residual = residual - code.detach()
        if spec.estimator == "straight_through":
            total = latent + (total - latent).detach()
        return Quantized(total, loss, codes, residuals)


def balanced(closeness: Tensor) -> Tensor:
    """Sinkhorn's scaling of [batch, codes], as logarithms, so that each code takes a like share of the batch."""
    plan = closeness / SINKHORN_TEMPERATURE
    for _ in range(SINKHORN_ROUNDS):
        plan = plan.log_softmax(dim=1).log_softmax(dim=0)
    return plan


def contrastive_loss(left: Tensor, right: Tensor, pairs: Tensor, temperature: float) -> Tensor:
    """InfoNCE in both directions. `pairs` [batch, 2] names the items: two pairs that share one are not opposed."""
    logits = F.normalize(left, dim=1) @ F.normalize(right, dim=1).T / temperature
    related = (pairs[:, None, :, None] == pairs[None, :, None, :]).flatten(2).any(dim=2).fill_diagonal_(False)
    logits, own = logits.masked_fill(related, -torch.inf), torch.arange(len(pairs))
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


def _closeness(vectors: Tensor, codebook: Tensor) -> Tensor:
    """Squared distances, negated, in units of the usual one to the nearest code: one temperature suits every level."""
    distances = vectors.square().sum(1, True) - 2 * vectors @ codebook.T + codebook.square().sum(1)
    return -distances / distances.detach().amin(dim=1).mean().clamp_min(1e-6)


def _mlp(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*[part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())][:-1])
