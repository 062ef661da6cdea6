"""Lookups in a map, against torchrec's."""

import numpy as np
import pytest

from features.zch.layout import RESERVED
from features.zch.policy import ZchSpec
from tests.features.zch.simulation import after_day, empty_state
from tests.support.zch_oracle import torchrec_rows


@pytest.mark.parametrize(("size", "buckets", "max_load"), [(4091, 2, 0.8), (3000, 3, 1.0), (40, 8, 0.8)])
def test_torchrec_finds_every_key_where_we_put_it(size, buckets, max_load):
    spec, rng = ZchSpec(size=size, buckets=buckets, max_load=max_load), np.random.default_rng(0)
    state, all_keys = empty_state(spec), rng.integers(2**63, size=3 * size)
    for day in range(6):
        keys = rng.choice(all_keys, size // 2)
        state = after_day(spec, state, day, keys)
    owners = state.rows["key"].copy()
    rows = spec.layout.find(owners, all_keys)
    np.testing.assert_array_equal(rows, torchrec_rows(owners, buckets, all_keys))
    assert sorted(rows[rows >= 0]) == np.flatnonzero(owners >= 0).tolist()
    assert (owners >= 0).sum() > 0.95 * spec.capacity * buckets
    assert (owners[spec.layout.lookup(owners, all_keys[rows < 0])] == RESERVED).all()
