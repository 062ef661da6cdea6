"""A new model's outputs start at their labels' base rates, and a trained model's biases are left alone."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy.special import expit, softmax

from features.config.feature_set import FeatureSet
from features.config.pipeline import MULTI_TASK_TYPES
from tests.support.checkpoints import read_checkpoint
from tests.support.project import DAY1, DAY2, Project
from trainer.config.sections.model import ModelSpec
from trainer.config.sections.tasks import Loss
from trainer.config.tasks import Task, Tasks
from trainer.families.ranking import RANKING_MODELS
from trainer.models.building import build_model
from trainer.models.output_biases import OutputBias, find_output_biases
from trainer.objectives.ranking.base_rates import BaseRates
from trainer.objectives.ranking.targets import Targets

ROWS_PER_DAY = 10_000
USER_MODEL = """
import torch

class Summed(torch.nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.intercept = torch.nn.Parameter(torch.tensor(0.0))
        self.mix = torch.nn.Linear(inputs.dim, 1)

    def forward(self, embeddings, numbers):
        return self.mix(embeddings.sum(1)).tanh() / 10 + self.intercept
"""


def write_rare_clicks(folder):
    project = Project(folder)
    rng = np.random.default_rng(0)
    for day in (DAY1, DAY2):
        project.write_events(
            day,
            user=rng.integers(3000, size=ROWS_PER_DAY),
            item=rng.integers(500, size=ROWS_PER_DAY),
            clicked=rng.permutation(ROWS_PER_DAY) < 70,
            seconds=rng.exponential(300, ROWS_PER_DAY),
        )
    features = {name: {"type": "id", "zch": {"size": 4096}} for name in ("user", "item")}
    project.configure(features=features, labels={"click": "clicked", "watch": "seconds"})
    project.write("summed.py", USER_MODEL)
    return project


@pytest.fixture
def rare_clicks(build_store_once):
    return build_store_once("rare_clicks", write_rare_clicks)


def base_rates_and_biases(tasks):
    """Returns a `BaseRates`, and the tensor of biases that it updates."""
    outputs = torch.zeros(Tasks(tasks).width)
    return BaseRates(Tasks(tasks), [OutputBias(n, "bias", outputs, n) for n in range(len(outputs))]), outputs


@pytest.mark.parametrize(
    ("name", "model", "train"),
    [
        ("plain", {"type": "deepfm", "label": "click"}, {}),
        ("thinned", {"type": "dlrm", "label": "click"}, {"negative_rate": 0.25}),
        ("users", {"type": "summed.py:Summed", "label": "click"}, {}),
    ],
)
def test_the_mean_score_is_near_a_rare_labels_rate(rare_clicks, name, model, train):
    result = rare_clicks.configure(name=name, model=model, train=train).fit()
    assert 2 / 3 < result["metrics"]["calibration"] < 3 / 2


@pytest.mark.slow
def test_a_regression_output_starts_at_the_label_mean_and_fine_tuning_keeps_the_bias(rare_clicks):
    model = {"type": "dlrm", "tasks": {"watch": {"loss": "l2"}}}
    _, scores = rare_clicks.configure(name="watch", model=model, train={}).fit_and_score()
    assert scores["score"].to_numpy().mean() == pytest.approx(300, rel=0.1)
    rare_clicks.fit("name=tuned", "train.holdout=0d", init_from="watch", fresh_optimizer=True)
    before, after = (read_checkpoint(rare_clicks, name)["dense/top.4.bias"].item() for name in ("watch", "tuned"))
    assert after == pytest.approx(before, abs=0.2)


@pytest.mark.parametrize("kind", RANKING_MODELS)
def test_each_models_biases_move_their_own_outputs(kind):
    tasks = [Task(name="stars", label="stars", loss=Loss(type="softmax_cross_entropy", classes=3))]
    if kind in MULTI_TASK_TYPES:
        tasks.append(Task(name="click", label="click"))
    features = {name: {"type": "id", "num_buckets": size} for name, size in (("a", 5), ("b", 500))}
    features["seen"] = {"type": "id", "input": "seen", "num_buckets": 5, "sequence": {"length": 2}}
    model = build_model(ModelSpec.parse({"type": kind}), Tasks(tasks), FeatureSet.parse({"features": features}))
    biases = find_output_biases(model, torch.device("cpu"))
    width = Tasks(tasks).width
    heads = 2 if kind == "rocket_launching" else 1
    assert sorted(bias.output for bias in biases) == sorted([*range(width)] * heads)

    inputs = torch.randn(4, len(model.front.field_names), model.table_dim), torch.empty(4, 0)
    with torch.no_grad():
        before = model.eval()(*inputs)
        BaseRates(Tasks(tasks), biases).apply(changes := np.arange(1.0, width + 1))
        np.testing.assert_allclose(model(*inputs) - before, np.tile(changes, (4, 1)), atol=1e-4)


def test_each_bias_follows_the_weighted_mean_of_labelled_rows_even_if_labels_arrive_late():
    rng = np.random.default_rng(0)
    row_count = 3000
    labels = {
        "click": rng.random(row_count) < 0.05,
        "like": rng.random(row_count) < 0.1,
        "stars": rng.choice(3, row_count, p=[0.7, 0.2, 0.1]),
        "watch": np.where(rng.random(row_count) < 0.2, rng.exponential(50, row_count), 0),
        "bought": np.where(np.arange(row_count) < 2000, np.nan, rng.random(row_count) < 0.2),  # unlabelled at first
    }
    losses = {
        "click": Loss(),
        "like": Loss(type="focal"),
        "stars": Loss(type="softmax_cross_entropy", classes=3),
        "watch": Loss(type="l2"),
        "bought": Loss(type="softmax_cross_entropy"),
    }
    weights = 1 + 2 * labels["click"]
    table = pa.table({name: values.astype(np.float32) for name, values in (labels | {"weight": weights}).items()})
    tasks = [Task(name=name, label=name, loss=loss) for name, loss in losses.items()]
    base_rates, outputs = base_rates_and_biases(tasks)
    for start in range(0, row_count, 500):
        state = base_rates.state()
        resumed, _ = base_rates_and_biases(tasks)
        resumed.load(state)
        targets = Targets.of(table[start : start + 500], Tasks(tasks), "weight", 1)
        changes = base_rates.observe(targets)
        np.testing.assert_array_equal(resumed.observe(targets), changes)
        base_rates.apply(changes)

    biases = outputs.numpy()
    scores = [*expit(biases[:2]), *softmax(biases[2:5]), biases[5], softmax(biases[6:])[1]]
    values = [labels["click"], labels["like"], *(labels["stars"] == n for n in range(3)), labels["watch"]]
    means = [np.average(column, weights=weights) for column in values]
    assert scores == pytest.approx([*means, np.average(labels["bought"][2000:], weights=weights[2000:])], rel=0.005)


def test_estimation_stops_after_enough_rows_and_never_starts_for_a_checkpoint_without_its_state():
    rows = pa.table({"click": np.float32([0, 0, 0, 1] * 500)})
    tasks = list(Tasks.binary("click"))
    targets = Targets.of(rows, Tasks(tasks), None, 1)
    new, _ = base_rates_and_biases(tasks)
    trained, _ = base_rates_and_biases(tasks)
    assert [new.observe(targets) is None for _ in range(3)] == [False, False, True]
    assert new.state() == {}
    trained.load({})
    assert trained.observe(targets) is None
