"""Point-in-time values, computed in process."""

from datetime import date

import numpy as np
import pyarrow as pa

from features.config.feature_set import FeatureSet
from features.engine.point_in_time import MAX_VALUES_PER_BLOCK, empty_events, values_for_day


def test_a_key_with_a_million_events_is_answered_a_block_at_a_time():
    spec = {"type": "history", "by": "u", "num_buckets": 9, "length": 20, "refresh": "event"}
    feature = FeatureSet.parse({"features": {"h": spec}}).point_in_time["h"]
    event_count = 1_000_000
    values = pa.ListArray.from_arrays(np.arange(event_count + 1), pa.array(np.arange(event_count)).cast(pa.string()))
    rows = pa.table(
        {
            "key": np.zeros(event_count, int),
            "time": np.arange(event_count),
            "counted": np.ones(event_count, bool),
            "value": values,
        }
    )
    answered_count = 0
    for block in values_for_day(feature, empty_events(feature), rows, date(1970, 1, 1), "UTC"):
        answered_count += len(block)
        assert len(block.flatten()) <= MAX_VALUES_PER_BLOCK
        assert block[-1].as_py() == [[str(n)] for n in range(answered_count - 21, answered_count - 1)]
    assert answered_count == event_count
