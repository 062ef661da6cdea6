"""What all feature types have in common: `sequence`."""

import pyarrow as pa
import pytest

from recmill import transform
from tests.support.simulated.market import STATELESS_FEATURES, random_rows


def as_list(value):
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, spec in STATELESS_FEATURES.items()
        if not spec.keys() & {"sequence", "stub_type", "embedding_name"}
    ],
)
def test_a_sequence_gives_at_each_step_what_the_plain_feature_gives(feature_files, name):
    features = {name: STATELESS_FEATURES[name]}
    if name == "crossed":
        features = {name: STATELESS_FEATURES[name] | {"input": ["word", "user"]}, "band": STATELESS_FEATURES["band"]}
    if name == "formula":
        features = {name: STATELESS_FEATURES[name] | {"expr": "price - user"}}
    rows = pa.Table.from_pylist(random_rows(0, 30))
    offsets = [0, 4, 4, 5, 30]
    sequences = {
        column: pa.ListArray.from_arrays(offsets, rows[column].combine_chunks()) for column in rows.column_names
    }

    plain = transform(features, rows)
    steps = transform(features | {name: features[name] | {"sequence": {"length": 20}}}, pa.table(sequences))
    for column in plain.column_names:
        values = list(map(as_list, plain[column].to_pylist()))
        assert steps[column].to_pylist() == [values[0:4], [], values[4:5], values[5:25]]
