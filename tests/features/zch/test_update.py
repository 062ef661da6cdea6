"""Updating and reshaping maps, against a table that is a plain dict."""

import numpy as np
import pytest

from features.zch.counts import merge_counts
from features.zch.layout import EMPTY
from features.zch.policy import ZchSpec
from features.zch.update import MapState, reshape_map, reshape_state
from tests.features.zch.dict_table import ADMISSIONS, EVICTIONS, DictTable
from tests.features.zch.simulation import advance, after_day, counts_of, day_context, day_of_keys, empty_state
from tests.support.zch_oracle import torchrec_rows


@pytest.mark.parametrize("admission", ADMISSIONS, ids=str)
@pytest.mark.parametrize("eviction", EVICTIONS, ids=str)
def test_maps_follow_the_rules_of_a_plain_dict(eviction, admission):
    eviction_count = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        buckets = int(rng.integers(1, 5))
        load = rng.choice([0.5, 0.8, 1])
        spec = ZchSpec(size=int(rng.integers(4 * buckets, 60)), buckets=buckets, max_load=load, **eviction, **admission)
        state = empty_state(spec)
        oracle = DictTable(spec)
        for day in np.cumsum(rng.choice([1, 1, 1, 3], 40)).tolist():
            keys, times = day_of_keys(rng, day, 120, int(rng.integers(0, 150)))
            before, state = state.rows["key"], after_day(spec, state, day, keys, times)
            evicted = oracle.advance(day, list(zip(keys.tolist(), times.tolist(), strict=True)))
            rows = np.flatnonzero(state.rows["key"] >= 0)
            # A row holds one key, so as lists these also say that no key has two.
            assert sorted(state.rows[rows].tolist()) == oracle.records("owners")
            assert state.waiting.tolist() == oracle.records("waiting")
            np.testing.assert_array_equal(spec.layout.find(state.rows["key"].copy(), state.rows["key"][rows]), rows)
            stayed = (before != EMPTY) & ~np.isin(before, evicted)
            np.testing.assert_array_equal(state.rows["key"][stayed], before[stayed])
            eviction_count += len(evicted)
    assert eviction_count > 20


@pytest.mark.parametrize("eviction", EVICTIONS[1:4], ids=str)
def test_in_a_crowded_bucket_an_owner_loses_its_row_only_to_a_stronger_id(eviction):
    """Past 128 rows a newcomer may not reach the weakest owner's row, which the dict knows nothing of."""
    spec = ZchSpec(size=3000, max_load=1, **eviction)
    rng = np.random.default_rng(0)
    state = empty_state(spec)
    loss_count = 0
    for day in range(12):
        keys = rng.choice(9000, 6000)
        before, state = state.rows, after_day(spec, state, day, keys)
        lost = (before["key"] >= 0) & (before["key"] != state.rows["key"]) & ~np.isin(before["key"], keys)
        arrived = state.rows[(state.rows["key"] >= 0) & (before["key"] != state.rows["key"])]
        lost_strengths = np.sort(spec.owner_strengths(before[lost], np.zeros(lost.sum(), bool), day_context(day)))[::-1]
        assert (lost_strengths < np.sort(spec.newcomer_strengths(arrived))[::-1][: len(lost_strengths)]).all()
        loss_count += lost.sum()
    assert loss_count > 1000


def test_a_table_of_another_shape_inherits_its_ids_or_the_strongest_of_them():
    old = ZchSpec(size=400, buckets=2, min_count=2, evict="lfu")
    rng = np.random.default_rng(0)
    state = after_day(old, empty_state(old), 0, *day_of_keys(rng, 0, 900, 3000))
    owners = state.rows[state.rows["key"] >= 0]

    def reshaped(**shape):
        spec = old.model_copy(update=shape)
        new = reshape_state(spec, range(spec.buckets), owners, state.waiting, day_context(1))
        occupied_rows = np.flatnonzero(new.rows["key"] >= 0)
        np.testing.assert_array_equal(
            torchrec_rows(new.rows["key"].copy(), spec.buckets, new.rows["key"][occupied_rows]), occupied_rows
        )
        return new.rows[occupied_rows], new.waiting

    grown, waiting = reshaped(size=3000, buckets=7)
    assert (sorted(grown.tolist()), waiting.tolist()) == (sorted(owners.tolist()), state.waiting.tolist())
    assert sorted(reshaped(size=50, buckets=1)[0]["count"]) == sorted(owners["count"])[-40:]
    layout = ZchSpec(size=2**21 + 2**17).layout
    assert (layout.find(reshape_map(state.rows["key"], layout), owners["key"]) >= 0).all()


def test_buckets_built_apart_equal_buckets_built_together():
    spec = ZchSpec(size=64, buckets=4, min_count=2)
    rng = np.random.default_rng(0)
    together = empty_state(spec)
    apart = [MapState.empty(spec.layout, range(1)), MapState.empty(spec.layout, range(1, 4))]
    for day in range(10):
        keys, times = day_of_keys(rng, day, 400, 600)
        counts = merge_counts([counts_of(keys[:99], times[:99]), counts_of(keys[99:], times[99:])])
        together = after_day(spec, together, day, keys, times)
        apart = [
            advance(spec, part, counts[np.isin(counts["key"] % 4, part.buckets)], day_context(day)) for part in apart
        ]
        np.testing.assert_array_equal(together.rows, np.concatenate([part.rows for part in apart]))
