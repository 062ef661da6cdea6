"""Sequence features that a model reads step by step, from their stored columns to its fields."""

import numpy as np
import pyarrow as pa
import pytest

import recmill
from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from tests.support.models import assert_scores_alike, registered_model
from tests.support.project import Project
from tests.support.simulated.tasks import holdout_rows
from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.input_layout import InputLayout
from trainer.config.sections.model import ModelSpec
from trainer.config.sequences import features_for_model, sequences_of
from trainer.config.tasks import Tasks
from trainer.models.building import build_model

RECENT = {"length": 3, "group": "recent"}
FEATURES = {
    "item": {"type": "id", "num_buckets": 9},
    "trail": {"type": "id", "sequence": RECENT, "separator": "|", "embedding_name": "item"},
    "stays": {"type": "raw", "sequence": RECENT},
    "seen": {"type": "history", "input": ["item", "price"], "by": "user", "length": 2},
    "price": {"type": "raw"},
}


def test_each_step_gets_a_slot_with_the_newest_first():
    raw = {"item": [7, 8], "trail": ["1|2;;3;4", ""], "stays": ["10;;30;40", ""], "price": [0.5, 1.5]}
    stored = recmill.transform({name: feature for name, feature in FEATURES.items() if name != "seen"}, raw)
    stored = stored.append_column("seen_item", [[[5, 6], [4]]])
    stored = stored.append_column("seen_price", pa.array([[1, 2], [3]], pa.list_(pa.float32())))
    features = features_for_model(FeatureSet.parse({"features": FEATURES}), ModelSpec(type="din"))
    layout = InputLayout(features)
    batch = layout.expand_steps(FeatureBatch.from_columns(stored, features, {}))

    def ids_by_step(name, row):
        bag_indices = [2 * step + row for step in range(layout.slot_counts[name])]
        return [batch.bags[name][index : index + 1].ids.tolist() for index in bag_indices]

    assert [ids_by_step("trail", 0), ids_by_step("trail", 1)] == [[[1, 2], [], [3]], [[], [], []]]
    assert batch.bags["trail"].weights.tolist() == [0.5, 0.5, 1]
    assert [ids_by_step("seen_item", 0), ids_by_step("seen_item", 1)] == [[[6], [5]], [[4], []]]
    # A row has: 3 stays, their count, 2 seen prices, their count, the price, and the lengths of trail and seen_item.
    assert batch.numbers.tolist() == [[10, 0, 30, 3, 2, 1, 2, 0.5, 3, 2], [0, 0, 0, 0, 3, 0, 1, 1.5, 0, 1]]


def test_aligned_features_make_one_sequence_whose_query_is_the_candidate():
    features = FeatureSet.parse({"features": {"other": {"type": "id", "embedding_name": "item"}} | FEATURES})
    spec = ModelSpec.parse({"type": "din", "sequences": {"seen": "multi_window_din"}, "number_embeddings": "mlp"})
    sequences = sequences_of(spec, features)
    assert [(sequence.features, sequence.query, sequence.encoder.type) for sequence in sequences] == [
        (["seen_item", "seen_price"], ["item"], "multi_window_din"),
        (["trail", "stays"], ["other"], "din"),
    ]
    fields = build_model(spec, Tasks.binary("click"), features).front.field_names
    assert fields == ["other", "item", "trail", "seen_item[0]", "seen_item[1]", "stays", "seen_price", "price"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"encoder": "dim"}, 'model.encoder: unknown type "dim". Did you mean "din"'),
        ({"encoder": {"type": "dot", "heads": 3}}, "heads does not apply to dot"),
        ({"sequences": {"sen_item": "din"}}, 'sequences.sen_item: no feature "sen_item". Did you mean "seen_item"'),
        ({"sequences": {"seen": {"type": "pooling", "query": "item"}}}, "pooling takes no query"),
        ({"sequences": {"item": "din"}}, "item is not a sequence"),
        (
            {"sequences": {"s": {"type": "din", "features": ["trail", "seen"]}}},
            "seen_item differs in length from trail",
        ),
        ({"sequences": {"seen": {"type": "din", "query": "trail"}}}, "query: trail is a sequence"),
        ({"encoder": {"type": "multi_window_din", "windows": [1, 2]}}, "more than the 2 steps of seen_item"),
        ({"groups": {"wide": ["iten"]}}, 'groups.wide: no feature "iten"'),
        ({"number_embeddings": {"type": "mlp", "features": "item"}}, "item gives ids"),
        ({"number_embeddings": [{"type": "mlp", "features": "price"}] * 2}, "price is named twice"),
    ],
)
def test_a_bad_option_is_refused_when_the_pipeline_loads(tmp_path, model, message):
    with pytest.raises(RecmillError, match=message):
        Project(tmp_path).configure(features=FEATURES, model={"type": "deepfm"} | model).load()


@pytest.mark.slow
def test_steps_score_alike_sharded_quantized_and_as_a_program(tasks_project):
    tasks_project.configure(model={"type": "din", "tasks": ["again"]}, export={"precision": "int8", "dense": "export"})
    result = tasks_project.train("train.batch_size=1024")
    rows = holdout_rows(tasks_project)
    unsharded = registered_model(tasks_project, result)
    sharded = registered_model(tasks_project, result, memory=["1MiB", "1MiB"])
    scores = unsharded.predict(rows)
    assert unsharded.warning is None
    assert_scores_alike(scores, tasks_project.holdout_scores(result), 0.02)
    assert_scores_alike(sharded.predict(rows), scores)
    with pytest.raises(RecmillError, match='no column "seen_price", which the history given in seen_item needs'):
        unsharded.predict(rows.drop_columns("seen_price"))
    one_by_one = [unsharded.predict(rows[row : row + 1])["score"][0].as_py() for row in range(3)]
    np.testing.assert_allclose(one_by_one, scores["score"][:3], atol=1e-6)
