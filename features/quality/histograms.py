"""Small histograms that days can be compared by, and the population stability index between two of them."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

Histogram = Mapping[int, int]
ID_BINS = 32
GROUPS = 10
RARE = 0.002


def id_histogram(ids: np.ndarray) -> dict[int, int]:
    return {number: int(count) for number, count in enumerate(np.bincount(ids % ID_BINS)) if count}


def number_histogram(numbers: np.ndarray) -> dict[int, int]:
    """The bins rise with the values, eight to each doubling: they are the first twelve bits of a float32."""
    bits = numbers.astype(np.float32, copy=False).view(np.int32) >> 20
    counts = np.bincount(np.where(bits < 0, -(bits & 2047), bits) + 2047)
    return {int(number) - 2047: int(counts[number]) for number in np.flatnonzero(counts)}


def merge_histograms(histograms: Iterable[Histogram]) -> dict[int, int]:
    total = Counter[int]()
    for each in histograms:
        total.update(each)
    return dict(sorted(total.items()))


def merge_rare_bins(histogram: Histogram) -> dict[int, int]:
    """Fewer bins of numbers: a rare one joins the next."""
    least, kept, carried = RARE * sum(histogram.values()), {}, 0
    for number in sorted(histogram):
        carried += histogram[number]
        if carried >= least:
            kept[number], carried = carried, 0
    return kept | ({max(histogram): carried} if carried else {})


def stability_index(now: Histogram, before: Histogram, ordered: bool) -> float | None:
    """The PSI, less what chance alone gives samples of these sizes. Bins of numbers are first joined into deciles."""
    bins = sorted({*now, *before})
    counts = np.array([[each.get(number, 0) for number in bins] for each in (now, before)], np.float64)
    if not counts.sum(1).all():
        return None
    if ordered:
        pooled = (counts / counts.sum(1, keepdims=True)).mean(0)
        groups = ((pooled.cumsum() - pooled / 2) * GROUPS).astype(int)
        counts = np.add.reduceat(counts, np.unique(groups, return_index=True)[1], axis=1)
    sizes = counts.sum(1)
    ours, theirs = (counts + 0.5) / (counts + 0.5).sum(1, keepdims=True)
    chance = (counts.shape[1] - 1) * (1 / sizes).sum()
    return max(0.0, float(((ours - theirs) * np.log(ours / theirs)).sum() - chance))
