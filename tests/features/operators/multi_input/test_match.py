"""`match` on a worked example."""

import pyarrow as pa

from tests.features.operators.computing import compute_feature


def test_match_finds_the_value_of_two_keys_whatever_form_the_map_has():
    nested = {"shoe": {"acme": 3, "zed": 8}, "hat": {"acme": 5}}
    entries = [(kind, list(brands.items())) for kind, brands in nested.items()]
    arrow_maps = pa.array([entries] * 4, pa.map_(pa.string(), pa.map_(pa.string(), pa.int8())))
    keys = {"kind": ["shoe", "hat", "hat", None], "brand": ["zed", "acme", "zed", "zed"]}
    for maps in (["shoe^acme:3,zed:8|hat^acme:5"] * 4, arrow_maps, [nested] * 4):
        assert compute_feature({"type": "match"}, maps=maps, **keys) == [8, 5, 0, 0]
