"""An id's key is the same XXH64 in recmill, in the xxhash package and in Spark."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from features.columns.hashing import hash_texts
from recmill import transform
from tests.support.project import hash_key


@given(st.lists(st.text(max_size=120), max_size=20), st.integers(0, 5))
def test_keys_equal_the_xxhash_package_also_on_a_slice(texts, start):
    assert hash_texts(pa.array(texts, pa.string())[start:]).tolist() == [hash_key(text) for text in texts[start:]]


def test_keys_are_right_at_every_length_around_the_block_sizes():
    texts = ["".join(chr(33 + (7 * n + i) % 90) for i in range(n)) for n in range(130)]
    assert hash_texts(pa.array(texts)).tolist() == list(map(hash_key, texts))


def test_keys_equal_sparks(spark):
    ids = {"text": ["007", "é中", "a" * 50], "small": [7, -1, 0], "big": [2**63 - 1, 2**53 + 1, -(2**63)]}
    rows = spark.createDataFrame(list(zip(*ids.values(), strict=True)), "text string, small int, big long")
    features = transform({name: {"type": "id", "zch": {"size": 8}} for name in ids}, ids)
    for name in ids:
        spark_keys = rows.selectExpr(f"xxhash64(cast({name} as string)) & {2**63 - 1}").collect()
        assert features[f"{name}__key"].to_pylist() == [row[0] for row in spark_keys]
