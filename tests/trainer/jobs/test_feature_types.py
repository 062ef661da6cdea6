"""Every type of feature through training, export and scoring."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import recmill
from features.config.feature_set import FeatureSet
from recmill import RecmillError
from tests.support.models import registered_model
from tests.support.project import DAY1_START, DAY3, DAY4
from tests.support.simulated.market import STATELESS_FEATURES, random_rows, write_feature_files
from trainer.batch.feature_batch import FeatureBatch

FITTED_FEATURES = {
    "word": {"type": "id", "vocab": {"size": 3}},
    "level": {"type": "raw", "input": "price", "quantiles": 4},
}
POINT_IN_TIME_FEATURES = {
    "seen": {"type": "history", "input": "item", "by": "user", "length": 5},
    "user_click_rate": {"type": "rate", "input": "click", "by": "user", "window": "2d", "normalizer": "zscore"},
}


def write_log(project, features, days):
    """Sets the project up with these features and 200 rows a day. Returns the raw rows."""
    write_feature_files(project)
    table = pa.Table.from_pylist(random_rows(0, 200 * days, days))
    project.write("log.parquet", table)
    project.configure(source={"path": "log.parquet", "time": "ts"}, features=features, train={"batch_size": 32})
    return table


@pytest.mark.slow
def test_export_matches_holdout_scores_without_store_or_feature_files(project):
    table = write_log(project, STATELESS_FEATURES | FITTED_FEATURES, 2)
    project.fg()
    result = project.train()
    model = registered_model(project, result)
    expected = project.holdout_scores(result)["score"]
    for name in ("words.txt", "tokenizer.json", "operators.py"):
        (project.folder / name).unlink()
    shutil.rmtree(project.folder / "store")
    np.testing.assert_allclose(model.predict(table[-len(expected) :])["score"], expected, rtol=0, atol=1e-5)
    assert len(model.predict(table[:0])) == 0


@pytest.mark.slow
def test_served_point_in_time_values_match_those_of_spark_for_the_next_day(project):
    table = write_log(
        project, {name: STATELESS_FEATURES[name] for name in ("user", "item")} | POINT_IN_TIME_FEATURES, 4
    )
    project.fg(end=DAY3)
    model = registered_model(project, project.train())
    project.fg()
    stored = pq.read_table(project.folder / f"store/features/dt={DAY4}")
    expected = model.outputs(FeatureBatch.from_columns(stored, model.features, model.maps))
    rows = table[-len(stored) :]
    for request_rows in (rows, rows.select(["user", "item"])):
        np.testing.assert_allclose(model.outputs(model.featurize(request_rows)), expected, rtol=0, atol=1e-6)

    row_before_state = {"user": 1, "item": 2, "ts": DAY1_START}
    with pytest.raises(RecmillError, match=f"times before {DAY3}.*Bring a column seen"):
        model.predict([row_before_state])
    rows_with_history = [
        row_before_state | {"seen": seen, "user_click_rate": 0.5} for seen in ("9;9;1;2;3;4;5", [1, 2, 3, 4, 5], "")
    ]
    score_from_text, score_from_list, score_without_history = (
        model.predict([row])["score"][0] for row in rows_with_history
    )
    assert score_from_text == score_from_list != score_without_history


def test_a_batch_folds_mean_pooling_into_weights_and_averages_number_sequences():
    features = {
        "w": {"type": "id", "weighted": True, "num_buckets": 9, "pooling": "mean"},
        "s": {"type": "id", "sequence": {}, "embedding_name": "w"},
        "n": {"type": "raw", "sequence": {}},
    }
    # \x1d is the default separator between the values of one cell.
    stored = recmill.transform(features, {"w": ["1:4\x1d2:2", ""], "s": ["3;;4", "5"], "n": ["1;2", ""]})
    batch = FeatureBatch.from_columns(stored, FeatureSet.parse({"features": features}), {})
    assert [bags.weights.tolist() for bags in batch.bags.values()] == [[2, 1], [0.5, 0.5, 1]]
    assert batch.numbers.tolist() == [[1.5], [0]]
