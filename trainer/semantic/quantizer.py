"""Residual quantization with fitted codebooks, in NumPy alone. RQ-KMeans and RQ-VAE both code their items with it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

CHUNK_VALUES = 2**21
MlpLayers = Sequence[tuple[np.ndarray, np.ndarray]]
"""The weight [out, in] and the bias [out] of each linear layer. A ReLU comes between two layers."""


def row_chunks(rows: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Yields slices of `rows`, short enough that a [slice, width] array has at most `CHUNK_VALUES` values."""
    step = max(CHUNK_VALUES // width, 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def squared_norms(vectors: np.ndarray) -> np.ndarray:
    """The squared length of each row: [vectors]."""
    return np.asarray(np.einsum("ij,ij->i", vectors, vectors))


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Each row scaled to length 1. A row of zeros stays as it is."""
    lengths = np.sqrt(squared_norms(vectors))[:, None]
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def relative_distances(vectors: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    """Squared distances [vectors, codes], less each vector's squared norm, which changes no row's order."""
    distances = vectors @ (-2 * codebook.T)
    distances += squared_norms(codebook.astype(distances.dtype))
    return np.asarray(distances)


def nearest_codes(vectors: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    """For each vector, the index of the codebook's nearest row."""
    return np.concatenate(
        [relative_distances(part, codebook).argmin(axis=1) for part in row_chunks(vectors, len(codebook))]
    )


@dataclass(frozen=True)
class VectorScaler:
    """Centres vectors and scales them to variance 1. All dimensions share one scale, which keeps the geometry."""

    normalize: bool
    """Whether vectors are first scaled to unit length."""
    mean: np.ndarray
    deviation: float

    @classmethod
    def fit(cls, sample: np.ndarray, normalize: bool) -> "VectorScaler":
        """Takes the mean [dim] and one deviation from the sample, after scaling it to unit vectors if `normalize`."""
        dim = sample.shape[1]
        uncentred = cls(normalize, np.zeros(dim), 1.0)
        mean = np.sum([uncentred(chunk).sum(axis=0) for chunk in row_chunks(sample, dim)], axis=0) / len(sample)
        centred = cls(normalize, mean, 1.0)
        variance = sum(squared_norms(centred(chunk)).sum() for chunk in row_chunks(sample, dim)) / sample.size
        return cls(normalize, mean, float(np.sqrt(variance)) or 1.0)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Scales in float64, so that the nearest code does not depend on one machine's or chunk's rounding."""
        exact = vectors.astype(np.float64)
        return np.asarray(((unit_vectors(exact) if self.normalize else exact) - self.mean) / self.deviation)


@dataclass(frozen=True)
class QuantizedVectors:
    """The codes of some vectors, and how closely they describe them."""

    codes: np.ndarray
    """[items, levels]"""
    errors: np.ndarray
    """[items, 1 + levels] squared reconstruction errors: with no codes, and then after each level."""


@dataclass(frozen=True)
class ResidualQuantizer:
    """A codebook [codes, dim] for each level. An RQ-VAE's codebooks lie in the latent space of its encoder."""

    scaler: VectorScaler
    codebooks: Sequence[np.ndarray]
    normalize_residuals: bool = False
    encoder: MlpLayers = field(default_factory=list)
    decoder: MlpLayers = field(default_factory=list)

    @property
    def dim(self) -> int:
        """The length of the input vectors."""
        return len(self.scaler.mean)

    @property
    def sizes(self) -> list[int]:
        """The number of codes of each level."""
        return [len(codebook) for codebook in self.codebooks]

    def quantize(self, vectors: np.ndarray) -> QuantizedVectors:
        """Codes vectors [items, dim]. Each level takes the code nearest to the residual of the levels before it."""
        codes = np.empty((len(vectors), len(self.codebooks)), np.int32)
        errors = np.empty((len(vectors), 1 + len(self.codebooks)), np.float32)
        for row_indices in row_chunks(np.arange(len(vectors)), max(self.dim, *self.sizes)):
            scaled = self.scaler(vectors[row_indices])
            latent = residual = _apply_mlp(self.encoder, scaled)
            errors[row_indices, 0] = squared_norms(scaled)
            for level, codebook in enumerate(self.codebooks):
                rescaled = self.normalize_residuals and level > 0
                residual = unit_vectors(residual) if rescaled else residual
                codes[row_indices, level] = code_indices = nearest_codes(residual, codebook)
                residual = residual - codebook[code_indices]
                difference = scaled - _apply_mlp(self.decoder, latent - residual) if self.decoder else residual
                errors[row_indices, level + 1] = squared_norms(difference) * (
                    errors[row_indices, level] if rescaled else 1
                )
        return QuantizedVectors(codes, errors)

    def last_level_distances(self, vectors: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Returns the `relative_distances` to the last level's codes, from the residual after the earlier `codes`."""
        residual = _apply_mlp(self.encoder, self.scaler(vectors))
        for level, codebook in enumerate(self.codebooks[:-1]):
            residual = residual - codebook[codes[:, level]]
            residual = unit_vectors(residual) if self.normalize_residuals else residual
        return relative_distances(residual, self.codebooks[-1])

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Returns the quantizer's arrays, under the names that they have in a fit's file."""
        tensors = {"mean": self.scaler.mean, "deviation": np.array([self.scaler.deviation])}
        tensors |= {f"codebook.{level}": codebook for level, codebook in enumerate(self.codebooks)}
        for part, layers in (("encoder", self.encoder), ("decoder", self.decoder)):
            for index, (weight, bias) in enumerate(layers):
                tensors |= {f"{part}.weight.{index}": weight, f"{part}.bias.{index}": bias}
        return tensors

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, np.ndarray], normalize: bool, normalize_residuals: bool
    ) -> "ResidualQuantizer":
        """The inverse of `to_tensors`. Other tensors are ignored."""

        def numbered(name: str) -> list[np.ndarray]:
            count = sum(key.startswith(f"{name}.") for key in tensors)
            return [tensors[f"{name}.{index}"] for index in range(count)]

        def layers(mlp: str) -> MlpLayers:
            return list(zip(numbered(f"{mlp}.weight"), numbered(f"{mlp}.bias"), strict=True))

        scaler = VectorScaler(normalize, tensors["mean"], float(tensors["deviation"][0]))
        return cls(scaler, numbered("codebook"), normalize_residuals, layers("encoder"), layers("decoder"))


def _apply_mlp(layers: MlpLayers, vectors: np.ndarray) -> np.ndarray:
    for index, (weight, bias) in enumerate(layers):
        vectors = (np.maximum(vectors, 0) if index else vectors) @ weight.T + bias
    return vectors
