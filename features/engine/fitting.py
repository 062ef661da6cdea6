"""Fits vocabularies, normalizers and quantile boundaries, from summaries that are made chunk by chunk and merged."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.hashing import hash_texts
from features.columns.ragged import Ragged
from features.config.feature_set import FeatureSet
from features.engine.feature_engine import FeatureEngine
from features.operators.base import Feature
from features.operators.encoding import FittedValues
from features.operators.normalizers import Normalizer
from features.runtime.errors import RecmillError

MAX_SAMPLE_SIZE = 200_000
"""Quantiles are exact up to this many values. Beyond it they come from a sample that depends only on the row ids."""


class NothingToFit(RecmillError):
    """Raised if the rows to fit on have no value of a feature."""

    def __init__(self, name: str) -> None:
        super().__init__(f"features.{name} has no values to fit on. Choose other days with fit.start and fit.end.")


def ready_to_fit(features: FeatureSet) -> list[str]:
    """Returns the unfitted features whose values depend on no other unfitted feature."""

    def depends_on_unfitted(name: str) -> bool:
        sources = set(features.fit_sources(name))
        return any(
            features.features[dependency].needs_fit for dependency in features.with_dependencies(sources) - sources
        )

    unfitted = features.unfitted()
    ready = [name for name in unfitted if not depends_on_unfitted(name)]
    if unfitted and not ready:
        raise RecmillError(f"features.{unfitted[0]} cannot be fitted, because its input depends on its fitted values.")
    return ready


def values_to_fit(engine: FeatureEngine, owner: str) -> Ragged:
    """Returns each row's values, without defaults, of all the features that share the fit of `owner`."""
    parts = []
    for name in engine.features.fit_sources(owner):
        feature = engine.features.features[name]
        computed = engine.computed(name)
        with computed.errors_by_row():
            values = feature.parse_values(computed.column)
            feature.require_width(values, computed.column)
        parts.append(Ragged.leaves(computed.group_steps(values.to_arrow())))
    by_row = np.argsort(np.concatenate([part.row_indices for part in parts]), kind="stable")
    merged = pa.concat_arrays([part.values for part in parts]).take(by_row)
    return Ragged(merged, np.sum([part.lengths for part in parts], axis=0), is_list_column=True)


def word_counts(values: Ragged) -> pa.Table:
    """Returns each distinct `word` with its `count`."""
    counts = pc.value_counts(values.values)
    return pa.table({"word": counts.field("values"), "count": counts.field("counts")})


@dataclass(frozen=True)
class NumberSummary:
    """The moments, the range and a sample of some numbers. `+` gives the summary of two sets together."""

    count: int
    mean: float
    squared_deviations: float
    """The sum of squared distances from the mean."""
    minimum: float
    maximum: float
    sample: np.ndarray
    sample_hashes: np.ndarray
    """The hash of each sampled value's row id. The values with the lowest hashes stay in the sample."""

    @classmethod
    def of(cls, values: Ragged, row_ids: np.ndarray, with_sample: bool) -> "NumberSummary":
        """Summarizes the rows' numbers. `with_sample` keeps a sample for quantiles, chosen by hashes of `row_ids`."""
        numbers = values.values.to_numpy()
        mean = float(numbers.mean()) if len(numbers) else 0.0
        hashes = (
            hash_texts(pa.array(row_ids).cast(pa.string()))[values.row_indices]
            if with_sample
            else np.empty(0, np.int64)
        )
        sampled = np.argsort(hashes, kind="stable")[:MAX_SAMPLE_SIZE]
        return cls(
            count=len(numbers),
            mean=mean,
            squared_deviations=float(np.square(numbers - mean).sum()),
            minimum=float(numbers.min(initial=np.inf)),
            maximum=float(numbers.max(initial=-np.inf)),
            sample=numbers[sampled],
            sample_hashes=hashes[sampled],
        )

    def __add__(self, other: "NumberSummary") -> "NumberSummary":
        count = self.count + other.count
        mean_difference = other.mean - self.mean
        other_share = other.count / max(count, 1)
        hashes = np.append(self.sample_hashes, other.sample_hashes)
        sampled = np.argsort(hashes, kind="stable")[:MAX_SAMPLE_SIZE]
        return NumberSummary(
            count=count,
            mean=self.mean + mean_difference * other_share,
            squared_deviations=self.squared_deviations
            + other.squared_deviations
            + mean_difference * mean_difference * self.count * other_share,
            minimum=min(self.minimum, other.minimum),
            maximum=max(self.maximum, other.maximum),
            sample=np.append(self.sample, other.sample)[sampled],
            sample_hashes=hashes[sampled],
        )


def fit_vocabulary(name: str, feature: Feature, commonest: Sequence[tuple[str, int]]) -> FittedValues:
    """Fits a vocabulary from `commonest`: (word, count) pairs, sorted by falling count and then by text."""
    assert feature.vocab
    words = [word for word, count in commonest if count >= feature.vocab.min_count and word != feature.default_id]
    if not words:
        raise NothingToFit(name)
    return FittedValues(words=words[: feature.vocab.size])


def fit_numbers(name: str, feature: Feature, summary: NumberSummary | None) -> FittedValues:
    """Fits the feature's normalizer constants and quantile boundaries, whichever of the two it has."""
    if summary is None or not summary.count:
        raise NothingToFit(name)
    normalizer = None
    if feature.normalizer and feature.normalizer.needs_fit:
        normalizer = _fit_zscore(summary) if feature.normalizer.method == "zscore" else _fit_minmax(summary)
    boundaries = None
    if feature.quantiles:
        boundaries = _fit_boundaries(summary.sample, feature.quantiles, normalizer or feature.normalizer)
    return FittedValues(normalizer=normalizer, boundaries=boundaries)


def fit_in_process(engine: FeatureEngine, name: str) -> FittedValues:
    """Fits a feature on the engine's rows alone."""
    feature = engine.features.features[name]
    values = values_to_fit(engine, name)
    if feature.vocab:
        counts = word_counts(values).sort_by([("count", "descending"), ("word", "ascending")])
        return fit_vocabulary(name, feature, [(row["word"], row["count"]) for row in counts.to_pylist()])
    return fit_numbers(name, feature, NumberSummary.of(values, np.arange(len(values)), bool(feature.quantiles)))


def _fit_zscore(summary: NumberSummary) -> Normalizer:
    # The constants are rounded, as their last bits depend on how the rows were divided among tasks.
    std = 1.0
    if summary.maximum > summary.minimum:
        std = float(f"{(summary.squared_deviations / summary.count) ** 0.5:.9g}")
    return Normalizer(method="zscore", mean=round(summary.mean, 9 - int(np.log10(std))), std=std)


def _fit_minmax(summary: NumberSummary) -> Normalizer:
    low = summary.minimum
    high = summary.maximum if summary.maximum > low else low + max(1.0, abs(low))
    return Normalizer(method="minmax", min=low, max=high)


def _fit_boundaries(sample: np.ndarray, quantiles: int, normalizer: Normalizer | None) -> list[float]:
    sample = np.sort(normalizer.apply(pa.array(sample)).drop_null().to_numpy() if normalizer else sample)
    cuts = np.arange(1, quantiles) * len(sample) // quantiles
    # A value equal to a boundary goes to the upper bucket, so a cut at the minimum would leave the lowest bucket empty.
    # Such a cut moves to the next larger value.
    cuts = np.maximum(cuts, (sample == sample[:1]).sum())
    return np.unique(sample[cuts[cuts < len(sample)]]).tolist()
