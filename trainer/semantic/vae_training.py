"""Trains an RQ-VAE: first as a plain autoencoder, and then with codebooks that k-means has begun."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from features.runtime.console import progress_bar
from features.runtime.errors import RecmillError
from trainer.config.sections.semantic_ids import SemanticIdsSpec
from trainer.semantic.kmeans import residual_kmeans
from trainer.semantic.quantizer import Layers, Quantizer, Scaling
from trainer.semantic.vae import Quantized, RqVae, contrastive_loss

WARM_UP, SETTLING = 0.2, 0.1
"""The shares of the steps that come before there are codebooks, and after the last revival."""
PATIENCE = 20
"""A code is dead once it has missed this many turns that even use would have given it."""


@dataclass(frozen=True)
class Pairs:
    rows: np.ndarray
    """[pairs, 2] of `vectors`, which are those of all items, and not yet scaled."""
    vectors: np.ndarray
    scaling: Scaling

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Their items [count, 2], and the scaled vectors of the left ones and then the right ones."""
        rows = self.rows[torch.randint(len(self.rows), (count,)).numpy()]
        return torch.from_numpy(rows), torch.from_numpy(self.scaling(self.vectors[rows.T.ravel()])).float()


def fit_vae(
    sample: np.ndarray, scaling: Scaling, sizes: Sequence[int], spec: SemanticIdsSpec, pairs: Pairs | None
) -> Quantizer:
    """`sample` is scaled already."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(spec.seed)
        model = RqVae(sample.shape[1], sizes, spec.vae)
        _train(model, torch.from_numpy(sample), spec, pairs)
    codebooks = [codebook.detach().numpy() for codebook in model.codebooks]
    return Quantizer(scaling, codebooks, False, _layers(model.encoder), _layers(model.decoder))


class Revival:
    """Moves each code that nothing chooses onto a vector of the batch."""

    def __init__(self, codebooks: Sequence[Tensor]) -> None:
        self.codebooks, self.idle = codebooks, [torch.zeros(len(codebook)) for codebook in codebooks]

    @torch.no_grad()
    def step(self, batch: Quantized) -> None:
        for codebook, idle, codes, given in zip(self.codebooks, self.idle, batch.codes, batch.residuals, strict=True):
            idle += len(codes) / len(codebook)
            idle[codes] = 0
            if len(dead := (idle > PATIENCE).nonzero()[: len(given), 0]):
                codebook[dead], idle[dead] = given[torch.randperm(len(given))[: len(dead)]], 0


def _train(model: RqVae, sample: Tensor, spec: SemanticIdsSpec, pairs: Pairs | None) -> None:
    vae, revival = spec.vae, Revival(list(model.codebooks))
    optimizer = torch.optim.Adam(model.parameters(), vae.learning_rate, fused=True)
    first_quantized = int(vae.steps * WARM_UP)
    with progress_bar() as bar:
        for step in bar.track(range(vae.steps), description="Training the RQ-VAE"):
            if step == first_quantized:
                _begin_codebooks(model, sample, spec)
            optimizer.param_groups[0]["lr"] = vae.learning_rate * min(1, 2 * (1 - step / vae.steps))
            batch = sample[torch.randint(len(sample), (vae.batch_size,))]
            items, paired = pairs.draw(max(vae.batch_size // 2, 2)) if pairs else (None, batch[:0])
            latent = model.encoder(torch.cat([batch, paired]))
            quantized = model.quantize(latent) if step >= first_quantized else None
            latent, loss = (quantized.latent, quantized.loss) if quantized else (latent, latent.new_zeros(()))
            loss = loss + F.mse_loss(model.decoder(latent[: len(batch)]), batch)
            if vae.pairs and items is not None:
                left, right = latent[len(batch) :].chunk(2)
                loss = loss + vae.pairs.weight * contrastive_loss(left, right, items, vae.pairs.temperature)
            _require_finite(loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if quantized and step < vae.steps * (1 - SETTLING):
                revival.step(quantized)
    _require_finite(nn.utils.parameters_to_vector(model.parameters()))


@torch.no_grad()
def _begin_codebooks(model: RqVae, sample: Tensor, spec: SemanticIdsSpec) -> None:
    latent = torch.cat([model.encoder(part) for part in sample.split(8192)])
    _require_finite(latent.square().sum())
    found = residual_kmeans(latent.numpy(), [len(each) for each in model.codebooks], spec.iterations, spec.seed)
    for codebook, centres in zip(model.codebooks, found, strict=True):
        codebook.copy_(torch.from_numpy(centres))


def _require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise RecmillError("The RQ-VAE has diverged, and nothing was written. Lower semantic_ids.vae.learning_rate.")


def _layers(mlp: nn.Sequential) -> Layers:
    return [(each.weight.detach().numpy(), each.bias.detach().numpy()) for each in mlp if isinstance(each, nn.Linear)]
