"""The steps from raw events to stored rows, run in process."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from features.columns.side_table import SideTable, stored_key_column
from features.engine.row_pipeline import ArrowExecutor, RowPipeline
from features.runtime.errors import BadValues
from features.store.suppression import SuppressionList
from tests.support.project import hash_key

EVENTS = pa.table({"user": ["a", "b", "c", "d"], "item": ["1", "2", "1", "3"], "stars": ["5", "4", "2", None]})
ITEMS = SideTable(["item"], pa.table({stored_key_column(0): ["1", "2"], "price": ["1,5", "20"]}))


@pytest.fixture
def make_pipeline(project):
    """A function of overrides, which returns the row pipeline that joins `ITEMS`, whose decimal mark is a comma."""
    project.configure(
        source={"path": "events/{dt}", "joins": [{"path": "items.csv", "key": "item", "decimal": ","}]},
        labels={"liked": "stars >= 4"},
        features={"user": {"type": "id", "zch": {"size": 8}}, "price": {"type": "raw"}},
    )
    return lambda *overrides: RowPipeline.from_pipeline(project.load(*overrides).data, [["price"]], SuppressionList())


def engine_over_events(pipeline):
    """Returns an engine over the rows that the pipeline selects from `EVENTS`."""
    executor = ArrowExecutor(pipeline, [ITEMS])
    rows = pipeline.select(executor, EVENTS)
    return pipeline.feature_engine(rows, pipeline.evaluate_labels(executor, rows))


def test_where_sees_joined_columns_and_labels_see_only_the_rows_that_it_keeps(make_pipeline):
    pipeline = make_pipeline("source.where=price < 10")
    engine = engine_over_events(pipeline)
    stored = pipeline.stored_features(engine).to_pydict()
    assert stored == {"user__key": [hash_key("a"), hash_key("c")], "price": [1.5, 1.5]}
    assert engine.labels["liked"] == pa.array([1, 0], pa.float32())
    assert pipeline.stored_row_mask(engine) is None


def test_a_null_label_is_refused_unless_the_pipeline_allows_it(make_pipeline):
    pipeline = make_pipeline()
    with pytest.raises(BadValues, match="label liked: 1 of 4 rows give null") as caught:
        engine_over_events(pipeline)
    assert list(caught.value.bad_row_indices) == [3]
    assert engine_over_events(replace(pipeline, allows_null_labels=True)).labels["liked"].to_pylist() == [1, 1, 0, None]


def test_the_rows_of_forgotten_ids_are_dropped(make_pipeline):
    pipeline = replace(make_pipeline(), forgotten={"user": np.array([hash_key("b"), hash_key("d")])})
    assert engine_over_events(pipeline).raw["user"].to_pylist() == ["a", "c"]


def test_source_samples_marks_the_rows_to_store_and_drops_none(make_pipeline):
    pipeline = make_pipeline(
        "source.where=stars > 0", "features.dear={type: expr, expr: price > 10, stub_type: true}", "source.samples=dear"
    )
    assert pipeline.stored_row_mask(engine_over_events(pipeline)).tolist() == [False, True, False]
