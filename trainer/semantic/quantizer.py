"""Fitted codebooks, and the coding of vectors with them. Both methods share this, and it needs numpy alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

CHUNK_VALUES = 2**21
Layers = Sequence[tuple[np.ndarray, np.ndarray]]
"""The weight [out, in] and the bias of each. A ReLU comes between two."""


def chunks(rows: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Few enough rows at a time that `width` numbers for each take little memory."""
    step = max(CHUNK_VALUES // width, 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def squares(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", vectors, vectors))


def unit(vectors: np.ndarray) -> np.ndarray:
    """Zeros stay zeros."""
    lengths = np.sqrt(squares(vectors))[:, None]
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def remoteness(vectors: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    """[vectors, codes] squared distances, less each vector's own square, which changes no order."""
    found = vectors @ (-2 * codebook.T)
    found += squares(codebook.astype(found.dtype))
    return np.asarray(found)


def nearest_codes(vectors: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    return np.concatenate([remoteness(part, codebook).argmin(axis=1) for part in chunks(vectors, len(codebook))])


@dataclass(frozen=True)
class Scaling:
    """Gives vectors a mean of 0 and a variance of 1 over all their numbers, which keeps their geometry."""

    normalize: bool
    mean: np.ndarray
    deviation: float

    @classmethod
    def fit(cls, sample: np.ndarray, normalize: bool) -> "Scaling":
        dim = sample.shape[1]
        plain = cls(normalize, np.zeros(dim), 1.0)
        centred = cls(normalize, np.sum([plain(part).sum(axis=0) for part in chunks(sample, dim)], 0) / len(sample), 1)
        variance = sum(squares(centred(part)).sum() for part in chunks(sample, dim)) / sample.size
        return cls(normalize, centred.mean, float(np.sqrt(variance)) or 1.0)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """In float64, so that which code is nearest does not hang on the rounding of one machine or chunk."""
        exact = vectors.astype(np.float64)
        return np.asarray(((unit(exact) if self.normalize else exact) - self.mean) / self.deviation)


@dataclass(frozen=True)
class Coded:
    codes: np.ndarray
    """[items, levels]"""
    errors: np.ndarray
    """[items, 1 + levels] squared errors: of the mean alone, and then with each further level."""


@dataclass(frozen=True)
class Quantizer:
    scaling: Scaling
    codebooks: Sequence[np.ndarray]
    normalize_residuals: bool = False
    encoder: Layers = field(default_factory=list)
    decoder: Layers = field(default_factory=list)

    @property
    def dim(self) -> int:
        return len(self.scaling.mean)

    @property
    def sizes(self) -> list[int]:
        return [len(codebook) for codebook in self.codebooks]

    def code(self, vectors: np.ndarray) -> Coded:
        """Each level takes the code nearest to what the levels before it left."""
        codes = np.empty((len(vectors), len(self.codebooks)), np.int32)
        errors = np.empty((len(vectors), 1 + len(self.codebooks)), np.float32)
        for rows in chunks(np.arange(len(vectors)), max(self.dim, *self.sizes)):
            scaled = self.scaling(vectors[rows])
            latent = residual = _through(self.encoder, scaled)
            errors[rows, 0] = squares(scaled)
            for level, codebook in enumerate(self.codebooks):
                rescaled = self.normalize_residuals and level > 0
                residual = unit(residual) if rescaled else residual
                codes[rows, level] = chosen = nearest_codes(residual, codebook)
                residual = residual - codebook[chosen]
                miss = scaled - _through(self.decoder, latent - residual) if self.decoder else residual
                errors[rows, level + 1] = squares(miss) * (errors[rows, level] if rescaled else 1)
        return Coded(codes, errors)

    def last_remoteness(self, vectors: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """[vectors, codes] for the last level, after the earlier ones of `codes`."""
        residual = _through(self.encoder, self.scaling(vectors))
        for level, codebook in enumerate(self.codebooks[:-1]):
            residual = residual - codebook[codes[:, level]]
            residual = unit(residual) if self.normalize_residuals else residual
        return remoteness(residual, self.codebooks[-1])

    def tensors(self) -> dict[str, np.ndarray]:
        found = {"mean": self.scaling.mean, "deviation": np.array([self.scaling.deviation])}
        found |= {f"codebook.{level}": codebook for level, codebook in enumerate(self.codebooks)}
        for part, layers in (("encoder", self.encoder), ("decoder", self.decoder)):
            for number, (weight, bias) in enumerate(layers):
                found |= {f"{part}.weight.{number}": weight, f"{part}.bias.{number}": bias}
        return found

    @classmethod
    def of(cls, tensors: Mapping[str, np.ndarray], normalize: bool, normalize_residuals: bool) -> "Quantizer":
        def numbered(name: str) -> list[np.ndarray]:
            return [tensors[f"{name}.{n}"] for n in range(sum(key.startswith(f"{name}.") for key in tensors))]

        encoder, decoder = (
            list(zip(numbered(f"{part}.weight"), numbered(f"{part}.bias"), strict=True))
            for part in ("encoder", "decoder")
        )
        scaling = Scaling(normalize, tensors["mean"], float(tensors["deviation"][0]))
        return cls(scaling, numbered("codebook"), normalize_residuals, encoder, decoder)


def _through(layers: Layers, vectors: np.ndarray) -> np.ndarray:
    for number, (weight, bias) in enumerate(layers):
        vectors = (np.maximum(vectors, 0) if number else vectors) @ weight.T + bias
    return vectors
