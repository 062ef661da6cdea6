"""Sharded tables give the rows, sums and scores that unsharded ones give."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import recmill
from trainer.serving.stored.row_format import BITS


@pytest.fixture(scope="module")
def rows(fourth_day_rows):
    return pa.Table.from_pylist([row | {"ts": row["ts"] + 86_400} for row in fourth_day_rows])


@pytest.mark.slow
@pytest.mark.parametrize("precision", BITS)
@pytest.mark.parametrize("memory", [[80, 40, 40], [3, 0, 1, 2], [1] * 9, [1]], ids=str)
def test_sharded_scores_equal_unsharded_ones(exports, rows, precision, memory):
    unsharded, sharded = (recmill.load_model(exports[precision], memory=sizes) for sizes in (None, memory))
    batch = unsharded.featurize(rows)
    for name in ("user", "item", "tags"):
        assert (np.diff(batch.bags[name].offsets) == 0).any()
    assert unsharded.features.features["item"].zch.layout.count_unknown(batch.bags["item"].ids)
    assert len(memory) == 1 or np.count_nonzero(sharded.tables.placement.tables["tags"].buckets) > 1

    for name, bags in sharded.featurize(rows).bags.items():
        np.testing.assert_array_equal(bags.ids, batch.bags[name].ids)
    torch.testing.assert_close(sharded.tables.pool(batch.bags), unsharded.tables.pool(batch.bags))
    for name in ("seen", "trail"):
        torch.testing.assert_close(
            *(model.tables.look_up_steps(name, batch.bags[name]) for model in (sharded, unsharded))
        )
    for part in (rows, rows[:1], rows[:0]):
        np.testing.assert_allclose(sharded.predict(part)["score"], unsharded.predict(part)["score"], rtol=0, atol=1e-6)
