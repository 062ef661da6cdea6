"""Each rank evaluates its share of the rows, and the merged figures are those of one rank."""

from contextlib import closing
from dataclasses import asdict
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from features.columns.days import Days
from features.store.manifest import ROW_ID
from tests.support.simulated.listens import VARIANTS
from tests.support.simulated.tastes import MODEL_OVERRIDES
from trainer.config.pipeline import MetricColumns
from trainer.config.tasks import Tasks
from trainer.distributed.launch import run_local_ranks
from trainer.distributed.process_group import join_ranks
from trainer.distributed.ranks import Ranks
from trainer.evaluation import task_metrics
from trainer.evaluation.base import EvalData, MetricRequest, ScoreFile
from trainer.evaluation.evaluate import evaluate
from trainer.evaluation.task_metrics import TaskMetrics
from trainer.jobs.fit import ModelFitter, training_ranks
from trainer.metrics import group_rows, pairwise
from trainer.metrics.top_k import TopKMetrics
from trainer.planning.plan import plan_training
from trainer.planning.start import StartOptions

CPU = torch.device("cpu")
TASKS = "{click: {}, watch: {loss: l2}, stars: {loss: {type: softmax_cross_entropy, classes: 3}}}"


def flattened(value, path=""):
    """The values of a nested result, by their paths."""
    if isinstance(value, dict | list | tuple | np.ndarray):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, part in items for key, leaf in flattened(part, f"{path}/{name}").items()}
    return {path: value}


def roughly(value):
    return pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value


def evaluate_checkpoint(project, overrides, nproc):
    """Evaluates the newest checkpoint on the holdout. Returns the result, each rank's count of rows, and the scores."""
    pipeline, scores_path = project.load(*overrides), project.folder / f"scores-{nproc}.parquet"

    def evaluate_on_rank(rendezvous=None):
        with training_ranks(pipeline, rendezvous) as ranks:
            plan = ranks.run_on_rank0(lambda: plan_training(pipeline, Days(), StartOptions(), None))
            fitter = ModelFitter(plan, StartOptions(), ranks)
            train_step = fitter._new_train_step()
            fitter._load_weights(train_step)
            with (
                patch.object(TaskMetrics, "add", autospec=True, side_effect=TaskMetrics.add) as add_batch,
                patch.object(TopKMetrics, "add", autospec=True, side_effect=TopKMetrics.add) as add_query,
                closing(ScoreFile(scores_path)) as score_file,
                train_step.evaluation_mode() as model,
            ):
                request = MetricRequest(plan.pipeline.metric_columns, True, True, True, score_file)
                result = evaluate(model, EvalData(plan.pipeline, plan.manifests, plan.holdout), request)
            measured_rows = sum(len(call.args[1]) for call in add_batch.call_args_list) + add_query.call_count
            return ranks.all_gather(flattened(asdict(result))), ranks.all_gather(measured_rows)

    results, counts = evaluate_on_rank() if nproc == 1 else run_local_ranks(nproc, evaluate_on_rank, CPU)
    assert all(result == results[0] for result in results)
    return results[0], counts, pq.read_table(scores_path).sort_by(ROW_ID)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture", "overrides"),
    [
        ("shop", ["metrics={group_by: user, target: price, slices: [click]}", "train.sharding=row_wise"]),
        (
            "tasks_project",
            ["model.type=shared_bottom", f"model.tasks={TASKS}"],
        ),
        ("tastes", ["model.type=dssm", *MODEL_OVERRIDES.get("dssm", [])]),
        ("listens", VARIANTS["dlrm_hstu"]),
        ("listens", VARIANTS["hstu"]),
    ],
    ids=["groups and slices", "several tasks", "two towers", "timeline ranker", "next item"],
)
def test_three_ranks_divide_the_rows_and_give_the_figures_of_one(request, fixture, overrides):
    project = request.getfixturevalue(fixture)
    overrides = [*overrides, "train.epochs=1"]
    project.fit(*overrides)
    expected, (row_count,), expected_scores = evaluate_checkpoint(project, overrides, 1)
    result, counts, scores = evaluate_checkpoint(project, overrides, 3)

    assert sum(counts) == row_count > 0
    if "items" not in scores.column_names:  # a query goes with its user's first row, wherever that is
        assert max(counts) <= 1.25 * row_count / 3
    assert max(counts) < row_count
    assert result == {key: roughly(value) for key, value in expected.items()}
    assert scores[ROW_ID] == expected_scores[ROW_ID]
    assert flattened(scores.to_pydict()) == {
        key: roughly(value) for key, value in flattened(expected_scores.to_pydict()).items()
    }


def test_spilt_groups_samples_and_crowded_slices_merge_exactly_though_a_rank_has_no_rows():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=900).astype(np.float32)
    columns = {
        ROW_ID: rng.permutation(900),
        "click": (logits + rng.normal(size=900) > 0).astype(np.float32),
        "watch": (logits + rng.normal(size=900)).round(),
        "user": rng.integers(70, size=900),
        "tab": rng.geometric(0.15, size=900),
    }
    rows = pa.table(columns)

    def measure(ranks, indices):
        with (
            patch.object(group_rows, "MAX_ROWS_IN_MEMORY", 300),
            patch.object(pairwise, "MAX_SAMPLED_ROWS", 200),
            patch.multiple(task_metrics, MAX_SLICE_VALUES=4, MAX_TRACKED_VALUES=12),
        ):
            metrics = TaskMetrics(Tasks.binary("click"), MetricColumns("user", "watch", {"tab": {}}))
            for start in range(0, len(indices), 64):
                batch = indices[start : start + 64]
                metrics.add(rows.take(batch), {"click": logits[batch]})
            metrics.finish_groups(ranks)
            ranks.reduce(metrics, TaskMetrics.merge)
            return metrics.result().as_json()

    def measure_on_rank(rendezvous):
        with join_ranks(CPU, rendezvous) as ranks:  # only the last rank has enough rows to spill
            return measure(ranks, np.split(np.arange(900)[::-1], [250, 250])[ranks.rank])

    expected = measure(Ranks(CPU, alone=True), np.arange(900))
    assert {"gauc", "xauc", "grouped_xauc"} <= expected["metrics"].keys()
    values, counts = np.unique(columns["tab"].astype(str), return_counts=True)
    largest = sorted(zip(values[:12].tolist(), counts[:12].tolist(), strict=True), key=lambda pair: -pair[1])[:4]
    rows_by_value = {value: figures["rows"] for value, figures in expected["slices"]["tab"].items()}
    assert rows_by_value == dict(largest) | {"(others)": 900 - sum(count for _, count in largest)}
    assert flattened(run_local_ranks(3, measure_on_rank, CPU)) == pytest.approx(flattened(expected), abs=1e-12)
