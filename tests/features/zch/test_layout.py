"""Lookups in a map, against torchrec's."""

import numpy as np
import pytest

from features.zch.layout import RESERVED
from features.zch.policy import ZchSpec
from tests.features.zch.simulation import after_day, empty_state
from tests.support.zch_oracle import torchrec_rows


@pytest.mark.parametrize(("size", "buckets", "max_load"), [(4091, 2, 0.8), (3000, 3, 1.0), (40, 8, 0.8)])
def test_torchrec_finds_every_key_where_we_put_it(size, buckets, max_load):
    spec = ZchSpec(size=size, buckets=buckets, max_load=max_load)
    rng = np.random.default_rng(0)
    state = empty_state(spec)
    all_keys = rng.integers(2**63, size=3 * size)
    for day in range(6):
        keys = rng.choice(all_keys, size // 2)
        state = after_day(spec, state, day, keys)
    row_keys = state.rows["key"].copy()
    row_indices = spec.layout.find(row_keys, all_keys)
    np.testing.assert_array_equal(row_indices, torchrec_rows(row_keys, buckets, all_keys))
    assert sorted(row_indices[row_indices >= 0]) == np.flatnonzero(row_keys >= 0).tolist()
    assert (row_keys >= 0).sum() > 0.95 * spec.capacity * buckets
    assert (row_keys[spec.layout.lookup(row_keys, all_keys[row_indices < 0])] == RESERVED).all()
