"""Fitted values, from summaries that can be made chunk by chunk and merged."""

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
"""Quantiles are exact up to this many values, and beyond it come from a sample that the row ids alone decide."""


class NothingToFit(RecmillError):
    def __init__(self, name: str) -> None:
        super().__init__(f"features.{name} has no values to fit on. Choose other days with fit.start and fit.end.")


def ready_to_fit(features: FeatureSet) -> list[str]:
    """Those that wait for no other feature's fitting."""
    unfitted = features.unfitted()

    def waits(name: str) -> bool:
        sources = set(features.fitted_from(name))
        return any(features.features[each].needs_fit for each in features.upstream(sources) - sources)

    ready = [name for name in unfitted if not waits(name)]
    if unfitted and not ready:
        raise RecmillError(f"features.{unfitted[0]} is fitted from a feature that waits for its fitted values.")
    return ready


def values_to_fit(evaluation: FeatureEngine, owner: str) -> Ragged:
    """Each row's values as they come, without the default, for all the features that share the fit."""
    found = []
    for name in evaluation.features.fitted_from(owner):
        feature, computed = evaluation.features.features[name], evaluation.computed(name)
        with computed.by_row():
            values = feature.parse_values(computed.column)
            feature.require_width(values, computed.column)
        found.append(Ragged.leaves(computed.in_rows(values.to_arrow())))
    order = np.argsort(np.concatenate([each.parents for each in found]), kind="stable")
    values = pa.concat_arrays([each.values for each in found]).take(order)
    return Ragged(values, np.sum([each.lengths for each in found], axis=0), True)


def word_counts(values: Ragged) -> pa.Table:
    counts = pc.value_counts(values.values)
    return pa.table({"word": counts.field("values"), "count": counts.field("counts")})


@dataclass(frozen=True)
class NumberSummary:
    count: int
    mean: float
    squares: float
    """The sum of squared distances from the mean."""
    low: float
    high: float
    sample: np.ndarray
    lots: np.ndarray
    """The values with the lowest lots are the sample."""

    @classmethod
    def of(cls, values: Ragged, row_ids: np.ndarray, sampled: bool) -> "NumberSummary":
        numbers = values.values.to_numpy()
        mean = float(numbers.mean()) if len(numbers) else 0.0
        lots = hash_texts(pa.array(row_ids).cast(pa.string()))[values.parents] if sampled else np.empty(0, np.int64)
        kept = np.argsort(lots, kind="stable")[:MAX_SAMPLE_SIZE]
        bounds = float(numbers.min(initial=np.inf)), float(numbers.max(initial=-np.inf))
        return cls(len(numbers), mean, float(np.square(numbers - mean).sum()), *bounds, numbers[kept], lots[kept])

    def __add__(self, other: "NumberSummary") -> "NumberSummary":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        sample, lots = np.append(self.sample, other.sample), np.append(self.lots, other.lots)
        kept = np.argsort(lots, kind="stable")[:MAX_SAMPLE_SIZE]
        squares = self.squares + other.squares + gap * gap * self.count * share
        bounds = min(self.low, other.low), max(self.high, other.high)
        return NumberSummary(count, self.mean + gap * share, squares, *bounds, sample[kept], lots[kept])


def fit_vocabulary(name: str, feature: Feature, commonest: Sequence[tuple[str, int]]) -> FittedValues:
    """`commonest` has words with their counts, in falling order of count and then in rising order of text."""
    assert feature.vocab
    words = [word for word, count in commonest if count >= feature.vocab.min_count and word != feature.default_id]
    if not words:
        raise NothingToFit(name)
    return FittedValues(words=words[: feature.vocab.size])


def fit_numbers(name: str, feature: Feature, summary: NumberSummary | None) -> FittedValues:
    if summary is None or not summary.count:
        raise NothingToFit(name)
    normalizer, boundaries = None, None
    # Stored constants are rounded, as the last bits depend on how the rows were divided among tasks.
    if feature.normalizer and feature.normalizer.needs_fit and feature.normalizer.method == "zscore":
        std = float(f"{(summary.squares / summary.count) ** 0.5:.9g}") if summary.high > summary.low else 1.0
        normalizer = Normalizer(method="zscore", mean=round(summary.mean, 9 - int(np.log10(std))), std=std)
    elif feature.normalizer and feature.normalizer.needs_fit:
        high = summary.high if summary.high > summary.low else summary.low + max(1.0, abs(summary.low))
        normalizer = Normalizer(method="minmax", min=summary.low, max=high)
    if feature.quantiles:
        scale = normalizer or feature.normalizer
        sample = np.sort(scale.apply(pa.array(summary.sample)).drop_null().to_numpy() if scale else summary.sample)
        places = np.arange(1, feature.quantiles) * len(sample) // feature.quantiles
        # A value at a boundary goes up, so a cut at the least value would divide nothing: it moves to the next value.
        places = np.maximum(places, (sample == sample[:1]).sum())
        boundaries = np.unique(sample[places[places < len(sample)]]).tolist()
    return FittedValues(normalizer=normalizer, boundaries=boundaries)


def fit_in_process(evaluation: FeatureEngine, name: str) -> FittedValues:
    """From one table of rows, as `recmill check` has."""
    feature, values = evaluation.features.features[name], values_to_fit(evaluation, name)
    if not feature.vocab:
        return fit_numbers(name, feature, NumberSummary.of(values, np.arange(len(values)), bool(feature.quantiles)))
    counts = word_counts(values).sort_by([("count", "descending"), ("word", "ascending")])
    return fit_vocabulary(name, feature, list(zip(*counts.to_pydict().values(), strict=True)))
