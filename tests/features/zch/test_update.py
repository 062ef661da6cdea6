from datetime import date, timedelta

import numpy as np
import pytest

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.chains import MAX_CHAIN_LENGTH, extend_chain
from features.store.manifest import MapRecord
from features.store.zch_maps import MapFiles, part_digest
from features.zch import counts as tallies
from features.zch.counts import aggregate_counts, merge_counts
from features.zch.layout import EMPTY, RESERVED
from features.zch.policy import DayContext, ZchSpec
from features.zch.update import MapState, MapUpdater, reshape_map, reshape_state
from tests.support.zch_oracle import torchrec_rows
from tests.zch_model import ADMISSIONS, DAY, EVICTIONS, DictTable


def empty(spec):
    return MapState.empty(spec.layout, range(spec.layout.buckets))


def day_of_keys(rng, day, population, rows):
    """Ids drift from day to day."""
    keys = (rng.zipf(1.3, rows) % population + day * population // 8) * 0x9E3779B97F4A7C1 & (2**63 - 1)
    return keys, day * DAY + rng.integers(5, size=rows)


def counts_of(keys, times):
    return aggregate_counts(keys, np.ones(len(keys), np.int64), times)


def today(day, mean=0):
    return DayContext(date(1970, 1, 1) + timedelta(day), "UTC", mean)


def advance(spec, state, counts, context):
    updater = MapUpdater(spec, MapState(state.buckets, state.rows.copy(), state.waiting))
    updater.advance(counts, context)
    return updater.state


def after_day(spec, state, day, keys, times=None):
    keys = np.array(keys, np.int64)
    counts = counts_of(keys, np.full(len(keys), day * DAY) if times is None else times)
    return advance(spec, state, counts, today(day, len(keys) / max(len(counts), 1)))


def owners_after(days, **options):
    """Of a table with room for two ids."""
    spec = ZchSpec(size=3, max_load=1, **options)
    state = empty(spec)
    for day, keys in enumerate(days):
        state = after_day(spec, state, day, keys)
    return {key for key in state.rows["key"].tolist() if key >= 0}


@pytest.mark.parametrize("admission", ADMISSIONS, ids=str)
@pytest.mark.parametrize("eviction", EVICTIONS, ids=str)
def test_maps_follow_the_rules_of_a_plain_dict(eviction, admission):
    evictions = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        buckets, load = int(rng.integers(1, 5)), rng.choice([0.5, 0.8, 1])
        spec = ZchSpec(size=int(rng.integers(4 * buckets, 60)), buckets=buckets, max_load=load, **eviction, **admission)
        state, model = empty(spec), DictTable(spec)
        for day in np.cumsum(rng.choice([1, 1, 1, 3], 40)).tolist():
            keys, times = day_of_keys(rng, day, 120, int(rng.integers(0, 150)))
            before, state = state.rows["key"], after_day(spec, state, day, keys, times)
            evicted = model.advance(day, list(zip(keys.tolist(), times.tolist(), strict=True)))
            rows = np.flatnonzero(state.rows["key"] >= 0)
            # A row holds one key, so as lists these also say that no key has two.
            assert sorted(state.rows[rows].tolist()) == model.records("owners")
            assert state.waiting.tolist() == model.records("waiting")
            np.testing.assert_array_equal(spec.layout.find(state.rows["key"].copy(), state.rows["key"][rows]), rows)
            stayed = (before != EMPTY) & ~np.isin(before, evicted)
            np.testing.assert_array_equal(state.rows["key"][stayed], before[stayed])
            evictions += len(evicted)
    assert evictions > 20


@pytest.mark.parametrize(
    ("options", "days", "expected"),
    [
        ({}, [[1] * 9, [2], [3]], {2, 3}),
        ({}, [[1, 2], [1, 2] + [3] * 9], {1, 2}),
        ({"evict": "lfu"}, [[1] * 9, [2], [3]], {1, 3}),
        ({"evict": "lfu"}, [[1, 2], [1, 1, 2] + [3] * 9], {1, 3}),
        ({"evict": "lfu", "half_life": None}, [[1, 1, 2, 2], [3], [3]], {1, 2}),
        ({"evict": "lfu", "half_life": None}, [[1, 1, 1, 2, 2], [3], [3], [3]], {1, 3}),
        ({"evict": "lfu", "half_life": "1d"}, [[1] * 9 + [2] * 4, [], [3]], {1, 2}),
        ({"evict": "lfu", "half_life": "1d"}, [[1] * 9 + [2] * 4, [], [], [3]], {1, 3}),
        ({"evict": "distance_lfu"}, [[1] * 9 + [2] * 3, [], [3]], {1, 2}),
        ({"evict": "distance_lfu", "decay_exponent": 2}, [[1] * 9 + [2] * 3, [], [3]], {1, 3}),
        ({"evict": "ttl", "ttl": "2d"}, [[1, 2], [3] * 9], {1, 2}),
        ({"evict": "ttl", "ttl": "2d"}, [[1, 2], [2], [3]], {2, 3}),
        ({"ttl": "1d"}, [[1, 2], []], set()),
        ({"min_count": 3}, [[1, 2], [1], [1, 2]], {1}),
        ({"min_count": 3, "ttl": "1d"}, [[1, 1], [], [1]], set()),
        ({"min_mean_multiple": 1.5}, [[1, 2, 2, 3, 3, 3]], {3}),
    ],
)
def test_who_has_a_row_in_worked_examples(options, days, expected):
    assert owners_after(days, **options) == expected


def test_each_event_has_the_stated_chance_and_the_draws_follow_seed_and_day():
    def admitted(day, events, seed=0):
        spec = ZchSpec(size=60_000, admit_probability=0.2, seed=seed)
        return np.isin(
            np.arange(20_000), after_day(spec, empty(spec), day, np.arange(20_000).repeat(events)).rows["key"]
        )

    first = admitted(0, 1)
    assert [first.mean(), admitted(0, 5).mean()] == pytest.approx([0.2, 1 - 0.8**5], abs=0.01)
    assert (first == admitted(0, 1)).all()
    assert [(first & other).mean() for other in (admitted(1, 1), admitted(0, 1, seed=1))] == pytest.approx(
        [0.04] * 2, abs=0.006
    )


def test_a_day_of_25_hours_is_one_day_old_at_most():
    start = 1_762_056_000 * 10**6  # of 2 November 2025 in New York
    records = counts_of(np.arange(3), start + np.array([-1, 0, 25 * 3600 * 10**6 - 1]))
    assert DayContext(date(2025, 11, 2), "America/New_York").ages(records).tolist() == [1, 0, 0]


@pytest.mark.parametrize("eviction", EVICTIONS[1:4], ids=str)
def test_in_a_crowded_bucket_an_owner_loses_its_row_only_to_a_stronger_id(eviction):
    """Past 128 rows a newcomer may not reach the weakest owner's row, which the dict knows nothing of."""
    spec, rng = ZchSpec(size=3000, max_load=1, **eviction), np.random.default_rng(0)
    state, losses = empty(spec), 0
    for day in range(12):
        keys = rng.choice(9000, 6000)
        before, state = state.rows, after_day(spec, state, day, keys)
        lost = (before["key"] >= 0) & (before["key"] != state.rows["key"]) & ~np.isin(before["key"], keys)
        came = state.rows[(state.rows["key"] >= 0) & (before["key"] != state.rows["key"])]
        weaker = np.sort(spec.owner_strengths(before[lost], np.zeros(lost.sum(), bool), today(day)))[::-1]
        assert (weaker < np.sort(spec.newcomer_strengths(came))[::-1][: len(weaker)]).all()
        losses += lost.sum()
    assert losses > 1000


def test_a_table_of_another_shape_inherits_its_ids_or_the_strongest_of_them():
    old, rng = ZchSpec(size=400, buckets=2, min_count=2, evict="lfu"), np.random.default_rng(0)
    state = after_day(old, empty(old), 0, *day_of_keys(rng, 0, 900, 3000))
    owners = state.rows[state.rows["key"] >= 0]

    def reshaped(**shape):
        spec = old.model_copy(update=shape)
        new = reshape_state(spec, range(spec.buckets), owners, state.waiting, today(1))
        held = np.flatnonzero(new.rows["key"] >= 0)
        np.testing.assert_array_equal(torchrec_rows(new.rows["key"].copy(), spec.buckets, new.rows["key"][held]), held)
        return new.rows[held], new.waiting

    grown, waiting = reshaped(size=3000, buckets=7)
    assert (sorted(grown.tolist()), waiting.tolist()) == (sorted(owners.tolist()), state.waiting.tolist())
    assert sorted(reshaped(size=50, buckets=1)[0]["count"]) == sorted(owners["count"])[-40:]
    layout = ZchSpec(size=2**21 + 2**17).layout
    assert (layout.find(reshape_map(state.rows["key"], layout), owners["key"]) >= 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"evict": "ttl"}, "needs the time to live"),
        ({"ttl": 30}, 'expected whole days, such as 30d, not "30"'),
        ({"ttl": "12h"}, "expected whole days"),
        ({"half_life": "3d"}, "half_life is for `evict: lfu`"),
        ({"evict": "lfu", "decay_exponent": 2}, "decay_exponent is for `evict: distance_lfu`"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(options, message):
    with pytest.raises(RecmillError, match=message):
        ZchSpec.parse({"size": 8} | options)


def test_tallies_merged_along_the_way_equal_one_tally(monkeypatch):
    monkeypatch.setattr(tallies, "MAX_UNMERGED_RECORDS", 50)
    keys, times = day_of_keys(np.random.default_rng(0), 0, 200, 3000)
    merged = merge_counts(counts_of(keys[n : n + 40], times[n : n + 40]) for n in range(0, 3000, 40))
    assert merged.tolist() == counts_of(keys, times).tolist()


@pytest.mark.parametrize(("size", "buckets", "max_load"), [(4091, 2, 0.8), (3000, 3, 1.0), (40, 8, 0.8)])
def test_torchrec_finds_every_key_where_we_put_it(size, buckets, max_load):
    spec, rng = ZchSpec(size=size, buckets=buckets, max_load=max_load), np.random.default_rng(0)
    state, everyone = empty(spec), rng.integers(2**63, size=3 * size)
    for day in range(6):
        keys = rng.choice(everyone, size // 2)
        state = after_day(spec, state, day, keys)
    owners = state.rows["key"].copy()
    found = spec.layout.find(owners, everyone)
    np.testing.assert_array_equal(found, torchrec_rows(owners, buckets, everyone))
    assert sorted(found[found >= 0]) == np.flatnonzero(owners >= 0).tolist()
    assert (owners >= 0).sum() > 0.95 * spec.capacity * buckets
    assert (owners[spec.layout.lookup(owners, everyone[found < 0])] == RESERVED).all()


def test_buckets_built_apart_equal_buckets_built_together():
    spec, rng = ZchSpec(size=64, buckets=4, min_count=2), np.random.default_rng(0)
    together, apart = empty(spec), [MapState.empty(spec.layout, range(1)), MapState.empty(spec.layout, range(1, 4))]
    for day in range(10):
        keys, times = day_of_keys(rng, day, 400, 600)
        counts = merge_counts([counts_of(keys[:99], times[:99]), counts_of(keys[99:], times[99:])])
        together = after_day(spec, together, day, keys, times)
        apart = [advance(spec, part, counts[np.isin(counts["key"] % 4, part.buckets)], today(day)) for part in apart]
        np.testing.assert_array_equal(together.rows, np.concatenate([part.rows for part in apart]))


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_snapshots_and_changes_give_back_each_days_state(tmp_path, evict):
    spec, rng = ZchSpec(size=64, buckets=2, min_count=2, evict=evict), np.random.default_rng(0)
    files, state, chain = MapFiles(Location.of(tmp_path), "t"), empty(spec), []
    ledger, follower = MapUpdater(spec, empty(spec)), MapFiles(Location.of(tmp_path), "t")
    files.folder.make_folder()
    for day in range(2 * MAX_CHAIN_LENGTH + 2):
        keys, times = day_of_keys(rng, day, 300, 60 * (day % 5))
        state, changes = after_day(spec, state, day, keys, times), ledger.advance(counts_of(keys, times), today(day))
        chain = extend_chain(chain, date(2025, 1, 1) + timedelta(day), "run")
        files.write(chain[-1], 0, ledger.state, changes if len(chain) > 1 else None)
        stored = files.read_state(spec.layout, chain, 0)
        assert (stored.rows.tolist(), stored.waiting.tolist()) == (state.rows.tolist(), state.waiting.tolist())
        digest = fingerprint([part_digest(state.rows["key"])])
        record = MapRecord(
            buckets=2, bucket_rows=32, chain=chain, fingerprint=digest, occupied=0, admitted=0, evicted=0
        )
        np.testing.assert_array_equal(files.owners(record), state.rows["key"])
        np.testing.assert_array_equal(follower.owners_in_place(record), state.rows["key"])
    assert len(chain) == 2
    assert (state.rows["key"] == EMPTY).any()
    with pytest.raises(RecmillError, match="not the one committed"):
        MapFiles(Location.of(tmp_path), "t").owners(record.model_copy(update={"fingerprint": "other"}))
