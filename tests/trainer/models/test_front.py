"""Sequence encoders, embeddings of numbers and feature selection."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch

import recmill
from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from tests.support.models import assert_scores_alike, registered_model
from tests.support.project import Project
from tests.support.simulated.tasks import holdout_rows
from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.input_layout import InputLayout
from trainer.config.sections.model import Encoder, ModelSpec, NumberEmbedding
from trainer.config.sequences import sequences_of, with_steps
from trainer.config.tasks import Tasks
from trainer.models.building import build_model
from trainer.models.layers.feature_selection import LOG_ODDS_SCALE, FeatureGates
from trainer.models.layers.number_embeddings import AutoDis
from trainer.models.layers.sequence_encoders import ENCODERS

close = torch.testing.assert_close


def attended(scores, steps):
    return sum(score.exp() * step for score, step in zip(scores, steps, strict=True)) / sum(s.exp() for s in scores)


def by_din(encoder, steps, query):
    if not len(steps):
        return torch.zeros(4)
    scores = [encoder.unit(torch.cat([step, query, step * query])[None])[0] for step in steps]
    return attended(scores, steps) if encoder.softmax else sum(map(torch.mul, scores, steps))


def by_self_attention(encoder, steps, query):
    queries, keys, values = encoder.inward(encoder.norm(steps + encoder.positions[: len(steps)])).split(4, 1)
    results = [
        torch.cat([attended(keys[:, head] @ own[head] / 2**0.5, values[:, head]) for head in (slice(2), slice(2, 4))])
        for own in queries
    ]
    return [(steps + encoder.outward(torch.stack(results))).mean(0)]


@pytest.mark.parametrize(
    ("spec", "naive"),
    [
        ({"type": "pooling"}, lambda _, steps, query: [steps.mean(0)]),
        ({"type": "pooling", "combiner": "sum"}, lambda _, steps, query: [steps.sum(0)]),
        ({"type": "pooling", "combiner": "max"}, lambda _, steps, query: [steps.amax(0)]),
        ({"type": "dot"}, lambda _, steps, query: [attended(steps @ query, steps)]),
        ({"type": "din"}, lambda *given: [by_din(*given)]),
        ({"type": "din", "softmax": True}, lambda *given: [by_din(*given)]),
        (
            {"type": "multi_window_din", "windows": [1, 2], "softmax": True},
            lambda encoder, steps, query: [by_din(encoder, own, query) for own in (steps[:1], steps[1:3], steps[3:])],
        ),
        ({"type": "self_attention"}, by_self_attention),
    ],
)
def test_an_encoder_equals_its_formula_whatever_lies_in_the_padding(spec, naive):
    torch.manual_seed(0)
    encoder = ENCODERS[spec["type"]](Encoder.parse(spec), 5, 4)
    steps, query = torch.randn(6, 5, 4, requires_grad=True), torch.randn(6, 4)
    found = encoder(steps, present := torch.arange(5) < torch.arange(6)[:, None], query)
    assert found.shape == (6, encoder.vectors, 4) and not found[0].any()
    for length in range(1, 6):
        close(found[length], torch.stack(naive(encoder, steps[length, :length], query[length])))
    found.sum().backward()
    assert steps.grad.isfinite().all() and not steps.grad[~present].any()


def test_autodis_equals_its_formula():
    layer, numbers = AutoDis(NumberEmbedding(type="autodis", temperature=0.5, skip=0.3), 2, 4), torch.randn(3, 2)
    for row, found in zip(numbers, layer(numbers), strict=True):
        for n, x in enumerate(row):
            hidden = torch.maximum(layer.first[n] * x, 0.01 * layer.first[n] * x)
            close(found[n], attended((layer.second[n].T @ hidden + 0.3 * hidden) / 0.5, layer.buckets[n]))


def test_a_gate_is_open_as_often_as_its_chance_which_is_what_scoring_uses():
    torch.manual_seed(0)
    gates, chances = FeatureGates(3, 0.6), torch.tensor([0.1, 0.5, 0.9])
    gates.odds.data = chances.logit() / LOG_ODDS_SCALE
    close((gates(20_000) > 0.5).float().mean(0), chances, atol=0.01, rtol=0)
    close(gates.eval()(2), chances.expand(2, 3))
    close(gates.penalty(), torch.tensor(0.3))


STEPS = {"length": 3, "group": "recent"}
SEQUENCES = {
    "item": {"type": "id", "num_buckets": 9},
    "trail": {"type": "id", "sequence": STEPS, "separator": "|", "embedding_name": "item"},
    "stays": {"type": "raw", "sequence": STEPS},
    "seen": {"type": "history", "input": ["item", "price"], "by": "user", "length": 2},
    "price": {"type": "raw"},
}


def test_steps_keep_their_places_the_newest_first():
    logged = {"item": [7, 8], "trail": ["1|2;;3;4", ""], "stays": ["10;;30;40", ""], "price": [0.5, 1.5]}
    stored = recmill.transform({name: own for name, own in SEQUENCES.items() if name != "seen"}, logged)
    stored = stored.append_column("seen_item", [[[5, 6], [4]]])
    stored = stored.append_column("seen_price", pa.array([[1, 2], [3]], pa.list_(pa.float32())))
    features = with_steps(FeatureSet.parse({"features": SEQUENCES}), ModelSpec(type="din"))
    layout = InputLayout(features)
    spread = layout.expand_steps(FeatureBatch.from_columns(stored, features, {}))

    def of_row(name, row):
        own = spread.bags[name]
        return [own[2 * slot + row : 2 * slot + row + 1].ids.tolist() for slot in range(layout.slot_counts[name])]

    assert [of_row("trail", 0), of_row("trail", 1)] == [[[1, 2], [], [3]], [[], [], []]]
    assert spread.bags["trail"].weights.tolist() == [0.5, 0.5, 1]
    assert [of_row("seen_item", 0), of_row("seen_item", 1)] == [[[6], [5]], [[4], []]]
    # stays and their count, seen_price and theirs, price, and the counts of trail and seen_item.
    assert spread.numbers.tolist() == [[10, 0, 30, 3, 2, 1, 2, 0.5, 3, 2], [0, 0, 0, 0, 3, 0, 1, 1.5, 0, 1]]


def test_aligned_features_make_one_sequence_whose_query_is_the_candidate():
    features = FeatureSet.parse({"features": {"other": {"type": "id", "embedding_name": "item"}} | SEQUENCES})
    spec = ModelSpec.parse({"type": "din", "sequences": {"seen": "multi_window_din"}, "number_embeddings": "mlp"})
    found = [(own.features, own.query, own.encoder.type) for own in sequences_of(spec, features)]
    assert found == [
        (["seen_item", "seen_price"], ["item"], "multi_window_din"),
        (["trail", "stays"], ["other"], "din"),
    ]
    front = build_model(spec, Tasks.binary("click"), features).front
    assert front.fields == ["other", "item", "trail", "seen_item[0]", "seen_item[1]", "stays", "seen_price", "price"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"encoder": "dim"}, 'model.encoder: unknown type "dim". Did you mean "din"'),
        ({"encoder": {"type": "dot", "heads": 3}}, "heads does not apply to dot"),
        ({"sequences": {"sen_item": "din"}}, 'sequences.sen_item: no feature "sen_item". Did you mean "seen_item"'),
        ({"sequences": {"seen": {"type": "pooling", "query": "item"}}}, "pooling takes no query"),
        ({"sequences": {"item": "din"}}, "item is no history"),
        (
            {"sequences": {"s": {"type": "din", "features": ["trail", "seen"]}}},
            "seen_item differs in length from trail",
        ),
        ({"sequences": {"seen": {"type": "din", "query": "trail"}}}, "query: trail is a sequence"),
        ({"encoder": {"type": "multi_window_din", "windows": [1, 2]}}, "more steps than the 2 of seen_item"),
        ({"groups": {"wide": ["iten"]}}, 'groups.wide: no feature "iten"'),
        ({"number_embeddings": {"type": "mlp", "features": "item"}}, "item gives ids"),
        ({"number_embeddings": [{"type": "mlp", "features": "price"}] * 2}, "price is named twice"),
    ],
)
def test_mistakes(tmp_path, model, message):
    with pytest.raises(RecmillError, match=message):
        Project(tmp_path).configure(features=SEQUENCES, model={"type": "deepfm"} | model).load()


def test_selection_ranks_the_features_that_matter_first(store, capsys):
    store.configure(model={"type": "dcn_v2", "tasks": ["click"], "selection": {"penalty": 0.05}})
    result = store.train("tracking.report=true")
    ranked = list((chances := result["selection"]).items())
    assert {name for name, _ in ranked[:2]} == {"user", "item"}
    assert ranked[1][1] > 0.9 > 0.5 > ranked[2][1]
    assert f"{chances['noise']:.3f}" in capsys.readouterr().err
    (folder,) = store.folder.glob(f"mlartifacts/*/{result['run_id']}/artifacts")
    assert json.loads((folder / "selection.json").read_text()) == chances
    assert (folder / "plots/selection.png").exists()
    assert list(store.train()["selection"].items()) == ranked  # with nothing new to train on


def test_steps_score_alike_sharded_quantized_and_as_a_program(store):
    store.configure(model={"type": "din", "tasks": ["again"]}, export={"precision": "int8", "dense": "export"})
    result, rows = store.train("train.batch_size=1024"), holdout_rows(store)
    whole, sharded = registered_model(store, result), registered_model(store, result, memory=["1MiB", "1MiB"])
    assert whole.warning is None
    assert_scores_alike(whole.predict(rows), store.holdout_scores(result), 0.02)
    assert_scores_alike(sharded.predict(rows), whole.predict(rows))
    with pytest.raises(RecmillError, match='no column "seen_price", which the history given in seen_item needs'):
        whole.predict(rows.drop_columns("seen_price"))
    alone = [whole.predict(rows[n : n + 1])["score"][0].as_py() for n in range(3)]
    np.testing.assert_allclose(alone, whole.predict(rows)["score"][:3], atol=1e-6)
