"""RQ-KMeans and the RQ-VAE find planted clusters, and a vector gets its nearest codes."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, pairwise_distances
from sklearn.preprocessing import normalize

from features.runtime.errors import RecmillError
from tests.trainer.semantic.simulated import clustered_items, fit_on
from trainer.semantic import quantizer as quantizer_module
from trainer.semantic.collisions import bucket_ids
from trainer.semantic.fitting import default_sizes

SMALL_VAE = {"hidden": [32], "latent_dim": 8, "steps": 150, "batch_size": 64, "learning_rate": 0.01}


def error_share_by_level(quantized):
    """Returns the share of the vectors' variance that is still unexplained after each level of codes."""
    return quantized.errors[:, 1:].sum(axis=0) / quantized.errors[:, 0].sum()


@pytest.mark.parametrize("shift", [0, 100_000])
def test_each_level_finds_its_planted_clusters(shift):
    _, vectors, far, near = clustered_items()
    codes = fit_on(vectors + shift, codebooks=[4, 4], normalize=False, sample=200).quantize(vectors + shift).codes
    assert adjusted_rand_score(far, codes[:, 0]) == adjusted_rand_score(near, codes[:, 1]) == 1


def test_kmeans_leaves_no_more_error_than_scikit_learn():
    vectors = np.random.default_rng(1).normal(size=(1000, 6))
    residual = normalize(vectors)
    expected = []
    total = residual.var(axis=0).sum() * len(residual)
    for _ in range(2):
        kmeans = KMeans(16, n_init=1, random_state=0).fit(residual)
        residual = residual - kmeans.cluster_centers_[kmeans.labels_]
        expected.append(kmeans.inertia_ / total)
    assert error_share_by_level(fit_on(vectors, codebooks=[16, 16]).quantize(vectors)) == pytest.approx(
        expected, rel=0.06
    )


@pytest.mark.parametrize("rescale", [False, True])
def test_each_code_is_the_nearest_even_when_vectors_are_quantized_in_chunks(monkeypatch, rescale):
    vectors = np.random.default_rng(2).normal(size=(300, 6))
    quantizer = fit_on(vectors, codebooks=[8, 5, 7], normalize_residuals=rescale)
    monkeypatch.setattr(quantizer_module, "CHUNK_VALUES", 100)
    quantized = quantizer.quantize(vectors)
    centred = normalize(vectors) - normalize(vectors).mean(axis=0)
    residual = centred / centred.std()
    length = 1
    for level, codebook in enumerate(quantizer.codebooks):
        distances = pairwise_distances(residual, codebook)
        assert (quantized.codes[:, level] == distances.argmin(axis=1)).all()
        assert quantized.errors[:, level + 1] == pytest.approx((length * distances.min(axis=1)) ** 2, rel=1e-3)
        residual = residual - codebook[distances.argmin(axis=1)]
        if rescale:
            residual = normalize(residual)
            length = length * distances.min(axis=1)
    assert (quantizer.last_level_distances(vectors, quantized.codes).argsort(axis=1) == distances.argsort(axis=1)).all()


def test_default_sizes_follow_the_catalogue():
    sizes = [default_sizes(*counts) for counts in ((2, 2), (1000, 1000), (10**6, 2**18), (10**6, 40))]
    assert sizes == [[2] * 3, [32] * 3, [256] * 3, [8] * 3]


@pytest.mark.parametrize("options", [{}, {"estimator": "gumbel"}, {"balance": True}])
def test_the_vae_finds_the_clusters_and_rebuilds_the_vectors(options):
    _, vectors, far, near = clustered_items()
    quantized = fit_on(vectors, method="rq_vae", codebooks=[4, 8], vae=SMALL_VAE | options).quantize(vectors)
    assert adjusted_rand_score(far, quantized.codes[:, 0]) > 0.95
    assert adjusted_rand_score(far * 4 + near, bucket_ids(quantized.codes)) > 0.8
    assert error_share_by_level(quantized)[1] < 0.03 < error_share_by_level(quantized)[0]


@pytest.mark.parametrize(
    "settings", [{}, {"method": "rq_vae", "vae": SMALL_VAE | {"steps": 10, "estimator": "gumbel"}}]
)
def test_the_seed_alone_decides_a_fit(settings):
    vectors = clustered_items()[1]
    first, again, other = (fit_on(vectors, seed=seed, **settings).codebooks[-1] for seed in (1, 1, 2))
    assert (first == again).all() and not np.allclose(first, other)


@pytest.mark.slow
def test_training_pairs_make_the_first_code_follow_the_paired_items(tmp_path):
    """The pairs follow the near clusters, which hold a sixteenth of the variance."""
    ids, vectors, _, near = clustered_items()
    rng = np.random.default_rng(3)
    lines = [f"{ids[n]},{ids[rng.choice(np.flatnonzero(near == near[n]))]}\n" for n in range(len(ids))]
    (tmp_path / "pairs.csv").write_text("left,right\n" + "".join(lines))
    pairs = {"pairs": {"path": str(tmp_path / "pairs.csv"), "weight": 1}, "steps": 400}
    scores = [
        adjusted_rand_score(
            near, fit_on(vectors, method="rq_vae", codebooks=[4, 4], vae=vae).quantize(vectors).codes[:, 0]
        )
        for vae in (SMALL_VAE, SMALL_VAE | pairs)
    ]
    assert scores[0] < 0.1 and scores[1] > 0.8


def test_a_diverging_vae_is_an_error():
    with pytest.raises(RecmillError, match="diverged.*Lower semantic_ids.vae.learning_rate"):
        fit_on(clustered_items()[1], method="rq_vae", vae=SMALL_VAE | {"learning_rate": 1e12})
