"""Computes one feature from columns in memory, and makes the inputs that several types' tests use."""

import pyarrow as pa
from hypothesis import strategies as st

from recmill import transform

TERMS = st.lists(st.sampled_from("abcd"), max_size=5)


MAPS = st.dictionaries(st.sampled_from("abcd"), st.integers(-9, 9), max_size=4)


STRING_LIST = pa.list_(pa.string())


def compute_feature(feature, column="f", **columns):
    """Returns the stored `column` of a feature called f, whose inputs are `columns`, in their order."""
    return transform({"f": {"input": list(columns)} | feature}, columns)[column].to_pylist()


def map_forms(maps):
    """Returns the maps in each form that a column may have: text, lists, Arrow maps, and the structs of JSON."""
    entries = [[f"{key}:{value}" for key, value in row.items()] for row in maps]
    as_map = pa.array([list(row.items()) for row in maps], pa.map_(pa.string(), pa.int64()))
    return [["\x1d".join(row) for row in entries], pa.array(entries, STRING_LIST), as_map, pa.array(maps)]


def encode_column(feature, values):
    """Returns the first stored column of a feature whose one input holds `values`."""
    return transform({"x": feature}, {"x": values}).column(0).to_pylist()
