"""From row groups to batches, against plain lists."""

import numpy as np
import pyarrow as pa
import pytest

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from trainer.data.batches import cut_into_batches
from trainer.data.pool import PoolLayout, RowPool
from trainer.data.read_plan import Window

IDS = {"type": "id", "num_buckets": 50}
FEATURES = FeatureSet.parse({"features": {"a": IDS, "tags": IDS, "n": {"type": "raw"}, "b": IDS}})


def table_of(rows):
    types = {"a": pa.int64(), "tags": pa.list_(pa.int64()), "n": pa.float32(), "b": pa.int64()}
    return pa.Table.from_pylist(rows, pa.schema(types))


def batches(windows, size, cost=None, mixed=False):
    """A window is a list of tables. Each leaves two places of its pool empty, as if rows had been filtered out."""
    form, planned, pools, start = PoolLayout(FEATURES, {}, ["tags"], ["n"]), [], [], 0
    for tables in windows:
        firsts = np.cumsum([0, *(len(table) + 2 for table in tables)]).tolist()
        planned.append(Window(tables, start, start + firsts[-1], (0,)))
        pool, rows = RowPool(form, firsts[-1]), sum(map(len, tables))
        pool.seal(list(map(pool.fill, firsts, tables)), planned[-1].permutation(rows) if mixed else None)
        pools.append(pool)
        start += firsts[-1]
    return planned, list(cut_into_batches(planned, iter(pools), size, cost, 0))


def as_rows(packed):
    bags = packed.unpack().bags
    ids = {name: [each.tolist() for each in np.split(own.ids, own.offsets[1:-1])] for name, own in bags.items()}
    return [{name: own[row] for name, own in ids.items()} | {"n": n} for row, (n,) in enumerate(packed.numbers)]


def listed(row):
    return row | {name: [] if row[name] is None else [row[name]] for name in "ab"}


@pytest.mark.parametrize("seed", range(24))
def test_batches_are_cut_by_size_and_cost_however_the_rows_come(seed):
    rng = np.random.default_rng(seed)
    size, most, mixed = int(rng.choice([1, 3, 8, 70])), [None, 10, 25][seed % 3], seed % 2
    rows = [
        {"a": n % 50, "tags": rng.integers(50, size=rng.integers(12)).tolist(), "n": n, "b": n % 7 or None}
        for n in range(200)
    ]
    groups = np.split(np.arange(200), np.sort(rng.integers(201, size=8)))
    planned = [groups[:1], groups[1:5], groups[5:]]
    windows, found = batches(
        [[table_of([rows[n] for n in own]) for own in each] for each in planned], size, most, mixed
    )

    expected = [[]]
    for window, numbers in zip(windows, map(np.concatenate, planned), strict=True):
        for row in (listed(rows[n]) for n in (numbers[window.permutation(len(numbers))] if mixed else numbers)):
            cost = sum(len(each[name]) for each in [*expected[-1], row] for name in ("a", "tags", "b"))
            if expected[-1] and (len(expected[-1]) == size or (most and cost > most)):
                expected.append([])
            expected[-1].append(row)
    assert [as_rows(batch.packed) for batch in found] == expected
    assert [batch.extras["n"].to_pylist() for batch in found] == [[row["n"] for row in own] for own in expected]

    first, empty = found[0].packed, {"a": [], "tags": [], "b": [], "n": 0}
    assert as_rows(first.padded_slice(slice(1, len(first)), len(first) + 1)) == [*expected[0][1:], empty, empty]


def test_plain_and_list_days_go_into_one_batch():
    rest = {"a": [0, 0], "b": [0, 0], "n": np.float32([0, 0])}
    _, (batch,) = batches([[pa.table({"tags": [1, None]} | rest)], [pa.table({"tags": [[2, 3], []]} | rest)]], 8)
    assert [row["tags"] for row in as_rows(batch.packed)] == [[1], [], [2, 3], []]


@pytest.mark.parametrize("bad", [50, -1, -2, 2**32])
@pytest.mark.parametrize(("name", "beside"), [("b", 0), ("b", None), ("tags", [])])
def test_an_id_outside_its_table_is_refused(name, beside, bad):
    """Nothing after the reader checks them."""
    row = {"a": 0, "tags": [], "n": 0, "b": 0}
    with pytest.raises(RecmillError, match=f"{name}.*outside its table"):
        batches([[table_of([row | {name: beside}, row | {name: [bad] if name == "tags" else bad}])]], 8)
