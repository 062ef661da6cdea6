"""Merging the counts of keys."""

import numpy as np

from features.zch import counts as counts_module
from features.zch.counts import merge_counts
from tests.features.zch.simulation import counts_of, day_of_keys


def test_counts_merged_along_the_way_equal_those_made_at_once(monkeypatch):
    monkeypatch.setattr(counts_module, "MAX_UNMERGED_RECORDS", 50)
    keys, times = day_of_keys(np.random.default_rng(0), 0, 200, 3000)
    merged = merge_counts(counts_of(keys[n : n + 40], times[n : n + 40]) for n in range(0, 3000, 40))
    assert merged.tolist() == counts_of(keys, times).tolist()
