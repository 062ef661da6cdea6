from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, pairwise_distances, pairwise_distances_argmin
from sklearn.preprocessing import normalize

from features.runtime.errors import RecmillError
from tests.trainer.semantic.simulated import clustered, items_of
from trainer.config.sections.semantic_ids import SemanticIdsSpec, VaeSpec
from trainer.semantic import quantizer as coding
from trainer.semantic.assigned import Assigned
from trainer.semantic.collisions import buckets, ordinals, reassigned
from trainer.semantic.fitting import default_sizes, fit_quantizer
from trainer.semantic.vae import RqVae, balanced, contrastive_loss
from trainer.semantic.vae_training import PATIENCE, Revival

SMALL = {"hidden": [32], "latent_dim": 8, "steps": 150, "batch_size": 64, "learning_rate": 0.01}


def fitted(vectors, **settings):
    return fit_quantizer(items_of(vectors), SemanticIdsSpec.parse(settings))


def error_left(coded):
    return coded.errors[:, 1:].sum(axis=0) / coded.errors[:, 0].sum()


@pytest.mark.parametrize("shift", [0, 100_000])
def test_each_level_finds_its_planted_clusters(shift):
    _, vectors, far, near = clustered()
    codes = fitted(vectors + shift, codebooks=[4, 4], normalize=False, sample=200).code(vectors + shift).codes
    assert adjusted_rand_score(far, codes[:, 0]) == adjusted_rand_score(near, codes[:, 1]) == 1


def test_kmeans_leaves_no_more_error_than_scikit_learn():
    vectors = np.random.default_rng(1).normal(size=(1000, 6))
    residual, expected = normalize(vectors), []
    total = residual.var(axis=0).sum() * len(residual)
    for _ in range(2):
        theirs = KMeans(16, n_init=1, random_state=0).fit(residual)
        residual = residual - theirs.cluster_centers_[theirs.labels_]
        expected.append(theirs.inertia_ / total)
    assert error_left(fitted(vectors, codebooks=[16, 16]).code(vectors)) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("rescale", [False, True])
def test_codes_are_the_nearest_whatever_the_chunks(monkeypatch, rescale):
    vectors = np.random.default_rng(2).normal(size=(300, 6))
    quantizer = fitted(vectors, codebooks=[8, 5, 7], normalize_residuals=rescale)
    monkeypatch.setattr(coding, "CHUNK_VALUES", 100)
    coded = quantizer.code(vectors)
    centred = normalize(vectors) - normalize(vectors).mean(axis=0)
    residual, length = centred / centred.std(), 1
    for level, codebook in enumerate(quantizer.codebooks):
        distances = pairwise_distances(residual, codebook)
        assert (coded.codes[:, level] == distances.argmin(axis=1)).all()
        assert coded.errors[:, level + 1] == pytest.approx((length * distances.min(axis=1)) ** 2, rel=1e-3)
        residual = residual - codebook[distances.argmin(axis=1)]
        if rescale:
            residual, length = normalize(residual), length * distances.min(axis=1)
    assert (quantizer.last_remoteness(vectors, coded.codes).argsort(axis=1) == distances.argsort(axis=1)).all()


def test_default_sizes_follow_the_catalogue():
    sizes = [default_sizes(*counts) for counts in ((2, 2), (1000, 1000), (10**6, 2**18), (10**6, 40))]
    assert sizes == [[2] * 3, [32] * 3, [256] * 3, [8] * 3]


@pytest.mark.parametrize("options", [{}, {"estimator": "gumbel"}, {"balance": True}])
def test_the_vae_finds_the_clusters_and_rebuilds_the_vectors(options):
    _, vectors, far, near = clustered()
    coded = fitted(vectors, method="rq_vae", codebooks=[4, 8], vae=SMALL | options).code(vectors)
    assert adjusted_rand_score(far, coded.codes[:, 0]) > 0.95
    assert adjusted_rand_score(far * 4 + near, buckets(coded.codes)) > 0.8
    assert error_left(coded)[1] < 0.03 < error_left(coded)[0]


@pytest.mark.parametrize("settings", [{}, {"method": "rq_vae", "vae": SMALL | {"steps": 10, "estimator": "gumbel"}}])
def test_the_seed_alone_decides_a_fit(settings):
    vectors = clustered()[1]
    first, again, other = (fitted(vectors, seed=seed, **settings).codebooks[-1] for seed in (1, 1, 2))
    assert (first == again).all() and not np.allclose(first, other)


def test_pairs_bring_together_what_the_vectors_keep_apart(tmp_path):
    """The pairs follow the near clusters, which hold a sixteenth of the variance."""
    ids, vectors, _, near = clustered()
    draw = np.random.default_rng(3)
    lines = [f"{ids[n]},{ids[draw.choice(np.flatnonzero(near == near[n]))]}\n" for n in range(len(ids))]
    (tmp_path / "pairs.csv").write_text("left,right\n" + "".join(lines))
    pairs = {"pairs": {"path": str(tmp_path / "pairs.csv"), "weight": 1}, "steps": 400}
    scores = [
        adjusted_rand_score(near, fitted(vectors, method="rq_vae", codebooks=[4, 4], vae=vae).code(vectors).codes[:, 0])
        for vae in (SMALL, SMALL | pairs)
    ]
    assert scores[0] < 0.1 and scores[1] > 0.8


def test_a_diverging_vae_is_an_error():
    with pytest.raises(RecmillError, match="diverged.*Lower semantic_ids.vae.learning_rate"):
        fitted(clustered()[1], method="rq_vae", vae=SMALL | {"learning_rate": 1e12})


def quantized(**options):
    torch.manual_seed(0)
    model, latent = RqVae(3, [5, 4], VaeSpec(latent_dim=3, **options)), torch.randn(50, 3, requires_grad=True)
    for codebook in model.codebooks:
        torch.nn.init.normal_(codebook)
    return model, latent, model.quantize(latent)


@pytest.mark.parametrize("estimator", ["straight_through", "gumbel"])
def test_estimators_give_the_sum_of_codes_and_pass_a_gradient(estimator):
    model, latent, found = quantized(estimator=estimator)
    first, second = (codebook.detach()[codes] for codebook, codes in zip(model.codebooks, found.codes, strict=True))
    torch.testing.assert_close(found.latent, first + second)
    misses = (latent - first).square().mean() + (latent - first - second).square().mean()
    torch.testing.assert_close(found.loss, 1.25 * misses)
    (gradient,) = torch.autograd.grad(found.latent.sum(), latent)
    agreeing = (
        found.codes[0].numpy() == pairwise_distances_argmin(latent.detach(), model.codebooks[0].detach())
    ).mean()
    if estimator == "gumbel":
        assert 0.5 < agreeing < 1 and gradient.abs().sum() > 0 and (gradient != 1).any()
    else:
        assert agreeing == 1 and (gradient == 1).all()


def test_a_code_that_nothing_chooses_moves_onto_a_vector():
    model, latent, _ = quantized()
    codebook, revival = model.codebooks[0].detach(), Revival(list(model.codebooks))
    codebook[:4], codebook[4] = latent.detach()[:4], 100
    for _ in range(PATIENCE):
        revival.step(model.quantize(latent))
    assert (codebook[:4] == latent[:4]).all() and (codebook[4] == latent).all(dim=1).any()


def test_balancing_shares_out_a_batch_that_all_prefers_one_code():
    closeness = -0.2 * torch.rand(400, 4, generator=torch.Generator().manual_seed(0)) - torch.tensor([0, 0.2, 0.2, 0.2])
    assert (closeness.argmax(dim=1) == 0).all()
    assert balanced(closeness).argmax(dim=1).bincount().tolist() == pytest.approx([100] * 4, abs=20)


def test_the_contrastive_loss_opposes_only_pairs_without_a_shared_item():
    left, right = np.random.default_rng(4).normal(size=(2, 4, 3))
    pairs, odds = [(0, 1), (2, 3), (1, 4), (5, 3)], np.exp(normalize(left) @ normalize(right).T / 0.5)
    terms = [
        -np.log(each[i, i] / sum(each[i, j] for j in range(4) if i == j or not {*pairs[i]} & {*pairs[j]}))
        for each in (odds, odds.T)
        for i in range(4)
    ]
    assert contrastive_loss(*map(torch.tensor, (left, right, pairs)), 0.5).item() == pytest.approx(np.mean(terms))


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=40), st.integers(0, 10), st.integers(1, 3))
def test_collisions_are_handled_as_a_set_and_a_loop_would(rows, fixed, levels):
    rows = [row[:levels] for row in rows]
    assert ordinals(np.array(rows)).tolist() == [rows[:n].count(row) for n, row in enumerate(rows)]
    distances, taken, expected = np.random.default_rng(5).random((len(rows), 5)), set(rows), list(rows)
    for n, row in enumerate(rows):
        free = [code for code in distances[n].argsort() if (*row[:-1], code) not in taken]
        if n >= fixed and row in rows[:n] and free:
            expected[n] = (*row[:-1], free[0])
            taken.add(expected[n])
    assert list(map(tuple, reassigned(np.array(rows), fixed, 5, lambda some: distances[some]))) == expected


def test_buckets_stay_apart_where_the_sizes_multiply_past_64_bits():
    assert buckets(np.array([[first, *[65_535] * 5] for first in (0, 1, 0)])).tolist() == [0, 1, 0]


def test_the_best_described_item_keeps_a_contested_code_and_another_takes_the_nearest_free():
    items = items_of(np.random.default_rng(6).normal(size=(60, 4)))
    quantizer = fitted(items.vectors, codebooks=[4, 32])
    assigned = Assigned.empty(quantizer).extended(items, quantizer.code(items.vectors), reassign=True)
    places = assigned.places(items.ids)
    codes, nearest = assigned.codes[places], assigned.nearest[places]
    residual = quantizer.scaling(items.vectors) - quantizer.codebooks[0][codes[:, 0]]
    distances, holders = (
        pairwise_distances(residual, quantizer.codebooks[1]),
        {tuple(c): n for n, c in enumerate(codes)},
    )
    moved = np.flatnonzero(codes[:, 1] != nearest[:, 1])
    assert len(holders) == 60 and len(moved) == 60 - len(Counter(map(tuple, nearest))) > 0
    for n in moved:
        assert distances[holders[tuple(nearest[n])]].min() < distances[n].min()
        assert all((codes[n, 0], code) in holders for code in np.flatnonzero(distances[n] < distances[n, codes[n, 1]]))
