"""The listwise softmax loss and its metric, against their formulas and in a training."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import ndcg_score

from features.runtime.errors import RecmillError
from tests.support.project import DAY2, Project, nth_day
from trainer.config.pipeline import MetricColumns
from trainer.config.sections.tasks import Loss
from trainer.config.tasks import Task, Tasks
from trainer.evaluation.task_metrics import TaskMetrics
from trainer.gate.promotion import promote
from trainer.metrics import group_rows
from trainer.objectives.ranking.targets import Targets

LIST_LENGTH = 8
REQUEST_COUNT_BY_DAY = (600, 200)  # of each day


def listwise_tasks(**options):
    return Tasks([Task(name="y", label="y", loss=Loss(type="listwise_softmax", session="request", **options))])


def mean_ndcg(sessions, labels, scores):
    lists = [sessions == session for session in np.unique(sessions)]
    return np.mean([ndcg_score([labels[rows]], [scores[rows]]) for rows in lists if len(set(labels[rows])) == 2])


@pytest.mark.parametrize(("alpha", "pointwise_share"), [(0, 0), (0.3, 0.3), (None, 0.5)])
def test_the_loss_equals_its_formula(alpha, pointwise_share):
    requests = ["a", "b", "a", "a", "b", "a", None, None, "c", "c"]
    labels = [1, 0, 0, None, 1, 1, 1, 0, 0, 0]
    weights = [1, 2, 3, 1, 0.5, 2, 1, 1, 1, 1]
    rows = pa.table({"y": pa.array(labels, pa.float32()), "request": requests, "weight": weights})
    outputs = torch.randn(10, 1, generator=torch.Generator().manual_seed(0), requires_grad=True)
    scores = outputs[:, 0].tolist()
    expected = 0
    labelled = [row for row in range(10) if labels[row] is not None]
    for row in labelled:
        same_request = [
            other for other in labelled if other == row or (requests[row] and requests[other] == requests[row])
        ]
        listwise = -labels[row] * math.log(
            math.exp(scores[row]) / sum(math.exp(scores[other]) for other in same_request)
        )
        pointwise = math.log1p(math.exp(-scores[row] if labels[row] else scores[row]))
        expected += weights[row] * (pointwise_share * pointwise + (1 - pointwise_share) * listwise)

    targets = Targets.of(rows, listwise_tasks(alpha=alpha), "weight", 1)
    assert targets.losses(outputs).item() == pytest.approx(expected, rel=1e-5)
    (gradient,) = torch.autograd.grad(targets.losses(outputs * 1e4), outputs)
    assert gradient.isfinite().all() and not gradient[3].any()


@pytest.mark.parametrize("rows_in_memory", [10**6, 100], ids=["in memory", "spilled"])
def test_the_metric_equals_scikit_learns_with_ties_and_across_batches(monkeypatch, rows_in_memory):
    monkeypatch.setattr(group_rows, "MAX_ROWS_IN_MEMORY", rows_in_memory)
    rng = np.random.default_rng(0)
    requests = rng.integers(100, size=600)
    scores = rng.normal(size=600).round(0).astype(np.float32)
    labels = (rng.random(600) < 0.2 + 0.3 * (scores > 0)).astype(np.float32)
    rows = pa.table({"y": labels, "request": pa.array(requests, mask=requests == 0)})
    metrics = TaskMetrics(listwise_tasks(), MetricColumns())
    for start in range(0, 600, 64):
        metrics.add(rows[start : start + 64], {"y": scores[start : start + 64]})
    known = requests != 0
    expected = mean_ndcg(requests[known], labels[known], scores[known])
    assert metrics.result().metrics["session_ndcg"] == pytest.approx(expected)


def test_rows_without_a_list_to_order_have_no_metric():
    assert TaskMetrics(listwise_tasks(), MetricColumns()).result().metrics == {}
    metrics = TaskMetrics(listwise_tasks(), MetricColumns())
    metrics.add(pa.table({"y": np.float32([1, 0]), "request": ["a", "b"]}), {"y": np.zeros(2, np.float32)})
    assert "session_ndcg" not in metrics.result().metrics


def write_requests(folder):
    """Each request shows 8 items, and the one with the highest number is clicked.

    The column `scattered` is a session id whose rows lie far apart.
    """
    project = Project(folder)
    rng = np.random.default_rng(0)
    for number, count in enumerate(REQUEST_COUNT_BY_DAY):
        items = np.stack([rng.choice(40, LIST_LENGTH, replace=False) for _ in range(count)])
        project.write_events(
            nth_day(number),
            request=np.arange(count).repeat(LIST_LENGTH),
            scattered=np.tile(np.arange(count), LIST_LENGTH),
            item=items.ravel(),
            clicked=(items == items.max(1, keepdims=True)).ravel(),
        )
    return project.configure(
        source={"path": "events/{dt}", "keep": ["request", "scattered"]},
        labels={"click": "clicked"},
        features={"item": {"type": "id", "num_buckets": 40}},
        model={"type": "deepfm", "loss": {"type": "listwise_softmax", "session": "request"}},
        train={"batch_size": 64},
    )


@pytest.fixture
def requests_project(build_store_once, tmp_path):
    return build_store_once("requests", write_requests).copy_to(tmp_path)


def test_the_listwise_term_alone_learns_to_order_each_request(requests_project, tmp_path, capsys):
    metrics = requests_project.fit("model.loss.alpha=0", scores_file=tmp_path / "scores.parquet")["metrics"]
    assert metrics["session_ndcg"] > 0.9  # a random order has 0.49
    assert "alone in theirs" not in capsys.readouterr().err
    scored = pq.read_table(tmp_path / "scores.parquet")
    sessions = pq.read_table(requests_project.folder / f"events/{DAY2}/part.parquet")["request"].to_numpy()
    expected = mean_ndcg(sessions, scored["click"].to_numpy(), scored["score"].to_numpy())
    assert metrics["session_ndcg"] == pytest.approx(expected)


@pytest.mark.slow
def test_a_version_is_evaluated_and_promoted_by_the_metric(requests_project):
    requests_project.configure(promote={"rules": [{"metric": "session_ndcg", "max_loss": 0.01}]})
    trained = requests_project.train("tracking.report=false")["metrics"]
    assert requests_project.evaluate()["metrics"]["session_ndcg"] == pytest.approx(trained["session_ndcg"])
    assert promote(requests_project.load())["promoted"]


def test_sessions_whose_rows_do_not_meet_in_a_batch_are_reported(requests_project, capsys):
    requests_project.fit("model.loss.session=scattered")
    assert "64 of the first 64 rows are alone in theirs" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("train.epochs=2", "shuffling would scatter them. Set train.shuffle to false"),
        ("model.loss=listwise_softmax", "listwise_softmax needs `session`"),
        ("model.loss.gamma=1", "gamma does not apply to listwise_softmax"),
    ],
)
def test_invalid_listwise_settings_are_refused(tmp_path, override, problem):
    project = write_requests(tmp_path)
    with pytest.raises(RecmillError, match=problem):
        project.load(override)
    project.load("train.epochs=2", "train.shuffle=false")
