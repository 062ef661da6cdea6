"""Updating a ZCH map chunk by chunk, compared with updating it a day at a time."""

from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pytest

from features.engine.key_counts import count_keys
from features.store.zch_maps import MapFiles
from features.zch.counts import aggregate_counts
from features.zch.policy import ZchSpec
from features.zch.update import MapState
from tests.support.project import DAY1, DAY1_START, DAY3, DAY4
from trainer.stream.training.admission import ZchAdmission


def empty_admission(spec):
    return ZchAdmission(spec, "UTC", MapState.empty(spec.layout, range(1)))


def add_events(admission, keys, days_later=0):
    """One event for each of `keys`, all at the start of a day."""
    times = np.full_like(keys, (DAY1_START + days_later * 86_400) * 10**6)
    day = date.fromisoformat(DAY1) + timedelta(days_later)
    admission.advance(aggregate_counts(keys, np.ones_like(keys), times), day)


def test_a_day_in_one_chunk_gives_sparks_map(shared_shop):
    data, rows, day = shared_shop.load().data, pa.table(shared_shop.stored_columns(DAY4)), date.fromisoformat(DAY4)
    for name, spec in data.zch_tables().items():
        files, stored_map = MapFiles(shared_shop.store.root, name), shared_shop.manifest(DAY3).maps[name]
        admission = ZchAdmission.from_daily_model(
            spec, "UTC", shared_shop.zch_row_keys(DAY3, name), 0, files, stored_map
        )
        admission.advance(count_keys(data, name, rows, day), day)
        np.testing.assert_array_equal(admission.updater.row_keys, shared_shop.zch_row_keys(DAY4, name))
    assert shared_shop.manifest(DAY4).maps["user"].evicted


@pytest.mark.parametrize("rule", [{"min_count": 3}, {"admit_probability": 0.2}])
def test_a_day_in_many_chunks_with_restarts_admits_the_same_ids_as_in_one(rule):
    spec, keys = ZchSpec(size=4096, **rule), np.random.default_rng(0).integers(500, size=1200)

    def admitted(chunks):
        admission = empty_admission(spec)
        for chunk in np.array_split(keys, chunks):
            add_events(admission, chunk)
            admission = ZchAdmission.from_arrays(spec, "UTC", admission.to_arrays())
        return set(admission.updater.row_keys.tolist())

    assert admitted(12) == admitted(1)
    assert 100 < len(admitted(1)) < 400


def test_an_id_is_not_evicted_on_a_day_on_which_it_was_seen():
    admission = empty_admission(ZchSpec(size=11))
    add_events(admission, np.arange(8))
    add_events(admission, np.arange(10, 13))
    assert set(admission.updater.row_keys.tolist()) == {-2, -1, *range(8)}
    add_events(admission, np.array([20]), days_later=1)
    assert 20 in admission.updater.row_keys
