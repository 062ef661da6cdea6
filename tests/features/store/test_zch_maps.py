"""A ZCH table's state survives being stored as a chain."""

from datetime import date, timedelta

import numpy as np
import pytest

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.chains import MAX_CHAIN_LENGTH, extend_chain
from features.store.manifest import MapRecord
from features.store.zch_maps import MapFiles, part_digest
from features.zch.layout import EMPTY
from features.zch.policy import ZchSpec
from features.zch.update import MapUpdater
from tests.features.zch.simulation import after_day, counts_of, day_context, day_of_keys, empty_state


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_snapshots_and_changes_give_back_each_days_state(tmp_path, evict):
    spec = ZchSpec(size=64, buckets=2, min_count=2, evict=evict)
    rng = np.random.default_rng(0)
    files = MapFiles(Location.of(tmp_path), "t")
    state = empty_state(spec)
    chain = []
    updater = MapUpdater(spec, empty_state(spec))
    in_place_reader = MapFiles(Location.of(tmp_path), "t")
    files.folder.make_folder()
    for day in range(2 * MAX_CHAIN_LENGTH + 2):
        keys, times = day_of_keys(rng, day, 300, 60 * (day % 5))
        state, changes = (
            after_day(spec, state, day, keys, times),
            updater.advance(counts_of(keys, times), day_context(day)),
        )
        chain = extend_chain(chain, date(2025, 1, 1) + timedelta(day), "run")
        files.write(chain[-1], 0, updater.state, changes if len(chain) > 1 else None)
        stored = files.read_state(spec.layout, chain, 0)
        assert (stored.rows.tolist(), stored.waiting.tolist()) == (state.rows.tolist(), state.waiting.tolist())
        digest = fingerprint([part_digest(state.rows["key"])])
        record = MapRecord(
            buckets=2, bucket_rows=32, chain=chain, fingerprint=digest, occupied=0, admitted=0, evicted=0
        )
        np.testing.assert_array_equal(files.read_row_keys(record), state.rows["key"])
        np.testing.assert_array_equal(in_place_reader.advance_cached_unverified(record), state.rows["key"])
    assert len(chain) == 2
    assert (state.rows["key"] == EMPTY).any()
    with pytest.raises(RecmillError, match="not the one committed"):
        MapFiles(Location.of(tmp_path), "t").read_row_keys(record.model_copy(update={"fingerprint": "other"}))
