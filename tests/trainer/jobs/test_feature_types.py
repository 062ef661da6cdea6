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

FITTED = {"word": {"type": "id", "vocab": {"size": 3}}, "level": {"type": "raw", "input": "price", "quantiles": 4}}
PAST = {
    "seen": {"type": "history", "input": "item", "by": "user", "length": 5},
    "eager": {"type": "rate", "input": "click", "by": "user", "window": "2d", "normalizer": "zscore"},
}


def write_log(project, features, days):
    """Sets the project up with these features and 200 rows a day. Returns the raw rows."""
    write_feature_files(project)
    table = pa.Table.from_pylist(random_rows(0, 200 * days, days))
    project.write("log.parquet", table)
    project.configure(source={"path": "log.parquet", "time": "ts"}, features=features, train={"batch_size": 32})
    return table


@pytest.mark.slow
def test_raw_rows_get_the_trainers_own_scores_after_every_file_is_gone(project):
    table = write_log(project, STATELESS_FEATURES | FITTED, 2)
    project.fg()
    result = project.train()
    model, expected = registered_model(project, result), project.holdout_scores(result)["score"]
    for name in ("words.txt", "tokenizer.json", "operators.py"):
        (project.folder / name).unlink()
    shutil.rmtree(project.folder / "store")
    np.testing.assert_allclose(model.predict(table[-len(expected) :])["score"], expected, rtol=0, atol=1e-5)
    assert len(model.predict(table[:0])) == 0


@pytest.mark.slow
def test_the_next_days_rows_get_the_point_in_time_values_that_spark_will_give_them(project):
    table = write_log(project, {name: STATELESS_FEATURES[name] for name in ("user", "item")} | PAST, 4)
    project.fg(end=DAY3)
    model = registered_model(project, project.train())
    project.fg()
    stored = pq.read_table(project.folder / f"store/features/dt={DAY4}")
    expected, rows = model.outputs(FeatureBatch.from_columns(stored, model.features, model.maps)), table[-len(stored) :]
    for form in (rows, rows.select(["user", "item"])):
        np.testing.assert_allclose(model.outputs(model.featurize(form)), expected, rtol=0, atol=1e-6)

    old = {"user": 1, "item": 2, "ts": DAY1_START}
    with pytest.raises(RecmillError, match=f"times before {DAY3}.*Bring a column seen"):
        model.predict([old])
    brought = [old | {"seen": seen, "eager": 0.5} for seen in ("9;9;1;2;3;4;5", [1, 2, 3, 4, 5], "")]
    text, listed, none = (model.predict([row])["score"][0] for row in brought)
    assert text == listed != none


def test_a_batch_folds_mean_pooling_into_weights_and_averages_number_sequences():
    features = {
        "w": {"type": "id", "weighted": True, "num_buckets": 9, "pooling": "mean"},
        "s": {"type": "id", "sequence": {}, "embedding_name": "w"},
        "n": {"type": "raw", "sequence": {}},
    }
    stored = recmill.transform(features, {"w": ["1:4\x1d2:2", ""], "s": ["3;;4", "5"], "n": ["1;2", ""]})
    examples = FeatureBatch.from_columns(stored, FeatureSet.parse({"features": features}), {})
    assert [bags.weights.tolist() for bags in examples.bags.values()] == [[2, 1], [0.5, 0.5, 1]]
    assert examples.numbers.tolist() == [[1.5], [0]]
