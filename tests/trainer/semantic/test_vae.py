"""The RQ-VAE's estimators, losses, balancing and reset of dead codes."""

import numpy as np
import pytest
import torch
from sklearn.metrics import pairwise_distances_argmin
from sklearn.preprocessing import normalize

from trainer.config.sections.semantic_ids import VaeSpec
from trainer.semantic.vae import RqVae, contrastive_loss, sinkhorn
from trainer.semantic.vae_training import DEAD_AFTER_EXPECTED_PICKS, DeadCodeReset


def quantize_random_batch(**options):
    torch.manual_seed(0)
    model, latent = RqVae(3, [5, 4], VaeSpec(latent_dim=3, **options)), torch.randn(50, 3, requires_grad=True)
    for codebook in model.codebooks:
        torch.nn.init.normal_(codebook)
    return model, latent, model.quantize(latent)


@pytest.mark.parametrize("estimator", ["straight_through", "gumbel"])
def test_estimators_give_the_sum_of_codes_and_pass_a_gradient(estimator):
    model, latent, batch = quantize_random_batch(estimator=estimator)
    first, second = (
        codebook.detach()[codes] for codebook, codes in zip(model.codebooks, batch.code_indices, strict=True)
    )
    torch.testing.assert_close(batch.quantized, first + second)
    misses = (latent - first).square().mean() + (latent - first - second).square().mean()
    torch.testing.assert_close(batch.loss, 1.25 * misses)
    (gradient,) = torch.autograd.grad(batch.quantized.sum(), latent)
    agreeing = (
        batch.code_indices[0].numpy() == pairwise_distances_argmin(latent.detach(), model.codebooks[0].detach())
    ).mean()
    if estimator == "gumbel":
        assert 0.5 < agreeing < 1 and gradient.abs().sum() > 0 and (gradient != 1).any()
    else:
        assert agreeing == 1 and (gradient == 1).all()


def test_a_code_that_nothing_chooses_moves_onto_a_vector():
    model, latent, _ = quantize_random_batch()
    codebook, reset = model.codebooks[0].detach(), DeadCodeReset(list(model.codebooks))
    codebook[:4], codebook[4] = latent.detach()[:4], 100
    for _ in range(DEAD_AFTER_EXPECTED_PICKS):
        reset.step(model.quantize(latent))
    assert (codebook[:4] == latent[:4]).all() and (codebook[4] == latent).all(dim=1).any()


def test_balancing_shares_out_a_batch_that_all_prefers_one_code():
    similarity = -0.2 * torch.rand(400, 4, generator=torch.Generator().manual_seed(0)) - torch.tensor(
        [0, 0.2, 0.2, 0.2]
    )
    assert (similarity.argmax(dim=1) == 0).all()
    assert sinkhorn(similarity).argmax(dim=1).bincount().tolist() == pytest.approx([100] * 4, abs=20)


def test_the_contrastive_loss_opposes_only_pairs_without_a_shared_item():
    left, right = np.random.default_rng(4).normal(size=(2, 4, 3))
    pairs, odds = [(0, 1), (2, 3), (1, 4), (5, 3)], np.exp(normalize(left) @ normalize(right).T / 0.5)
    terms = [
        -np.log(direction[i, i] / sum(direction[i, j] for j in range(4) if i == j or not {*pairs[i]} & {*pairs[j]}))
        for direction in (odds, odds.T)
        for i in range(4)
    ]
    assert contrastive_loss(*map(torch.tensor, (left, right, pairs)), 0.5).item() == pytest.approx(np.mean(terms))
