"""Training tasks whose labels are known only once an outcome's window has closed."""

from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks import late_outcomes
from features.quality.gate import QualitySpec, find_faults
from features.runtime.errors import RecmillError
from features.store.verdicts import VerdictLog
from recmill.api import commands
from recmill.api.check import check_pipeline
from tests.support.project import Project, nth_day
from trainer.objectives.ranking.rows import RowRankingObjective

ROWS, DAYS = 20_000, 10


@pytest.fixture(scope="module")
def built_late(build_store_once):
    def write_project(folder):
        late_outcomes.simulate(folder, DAYS, ROWS, 0)
        return Project(folder).configure(**late_outcomes.PIPELINE)

    return build_store_once("late_outcomes", write_project)


@pytest.fixture
def late(built_late, tmp_path):
    return built_late.copy_to(tmp_path)


def once(project, days, before=None):
    """A count of 1 for each row of these days, or for each that is earlier than the time `before`."""
    earlier = pc.field("__time") < datetime.fromisoformat(before).replace(tzinfo=UTC) if before else None
    folders = (project.folder / f"store/features/dt={nth_day(day)}" for day in days)
    tables = (pq.read_table(folder, columns=["__row_id"], filters=earlier) for folder in folders)
    return Counter(row for table in tables for row in table["__row_id"].to_pylist())


@pytest.fixture
def row_counts(monkeypatch):
    """For each task, how often it has been trained on each row."""
    counts = {"click": Counter(), "buy": Counter()}

    def stage(objective, rows, rate, real=RowRankingObjective.stage):
        prepared = real(objective, rows, rate)()
        for task, weights in zip(objective.tasks, prepared.targets.weights.numpy(), strict=True):
            counts[task.name].update(rows.extras["__row_id"].to_numpy()[weights > 0].tolist())
        return lambda: prepared

    columns = RowRankingObjective.target_columns.fget
    with_row_ids = property(lambda objective: [*columns(objective), "__row_id"])
    monkeypatch.setattr(RowRankingObjective, "target_columns", with_row_ids)
    monkeypatch.setattr(RowRankingObjective, "stage", stage)
    return counts


@pytest.mark.slow
def test_the_conversion_rate_is_calibrated_where_taking_open_windows_for_negatives_is_not(late, tmp_path_factory):
    truth = late_outcomes.simulate(tmp_path_factory.mktemp("truth"), DAYS, ROWS, 0)
    result = late.train()
    late.train("name=hasty", "model.tasks=[click, hasty]")
    assert late_outcomes.calibration(late.path, "late/1", "buy", *truth) == pytest.approx(1, abs=0.05)
    assert late_outcomes.calibration(late.path, "hasty/1", "hasty", *truth) < 0.5

    # The holdout has the last day's clicks, and the purchases of the rows whose windows closed on it.
    scores = late.holdout_scores(result).to_pandas()
    for task, day in (("click", DAYS - 1), ("buy", DAYS - 4)):
        task_scores = scores.dropna(subset=task)
        assert Counter(task_scores["__row_id"]) == once(late, [day])
        assert result["metrics"][f"auc/{task}"] == pytest.approx(
            roc_auc_score(task_scores[task], task_scores[f"score_{task}"]), abs=1e-6
        )
    assert commands.promote(late.load())["promoted"]
    assert late.evaluate()["metrics"] == pytest.approx(result["metrics"], abs=1e-5)


def test_each_task_takes_each_row_once_as_it_matures(late, row_counts):
    late.fit(end=nth_day(2))
    assert (row_counts["click"], row_counts["buy"]) == (once(late, [0, 1]), Counter())
    late.fit("train.holdout=6h", end=nth_day(4))
    assert row_counts["click"] == once(late, range(5), f"{nth_day(4)} 18")
    assert row_counts["buy"] == once(late, range(2), f"{nth_day(1)} 18")
    late.fit("train.shuffle=true", end=nth_day(7))
    assert (row_counts["click"], row_counts["buy"]) == (once(late, range(7)), once(late, range(4)))


def test_rows_of_an_excluded_day_or_from_before_the_start_do_not_come_back_as_they_mature(late, row_counts):
    VerdictLog(late.store, "late").add(late.manifest(nth_day(2)), "person", "excluded")
    late.fit("model={type: deepfm, tasks: {buy: {space: click}}}", start=nth_day(1), end=nth_day(7))
    clicked = {
        row
        for day in (1, 3)
        for row, click in zip(*map(late.stored_columns(nth_day(day)).get, ("__row_id", "click")), strict=True)
        if click
    }
    assert row_counts["buy"] == Counter(clicked)


@pytest.mark.slow
def test_a_task_that_waits_gets_its_report(late):
    late.train("model={type: deepfm, label: buy}", "tracking.report=true", end=nth_day(4))
    (page,) = late.folder.rglob("report.html")
    assert 'alt="calibration"' in page.read_text()


def test_rows_of_a_day_with_another_definition_do_not_come_back_as_they_mature(late, row_counts, capsys):
    old = late.manifest(nth_day(1))
    features = old.spec["features"] | {"user": old.spec["features"]["user"] | {"default": "nobody"}}
    late.fit("model={type: deepfm, label: buy}", end=nth_day(4))
    late.store.commit(old.model_copy(update={"spec": old.spec | {"features": features}, "number": old.number + 1}))
    late.fit("model={type: deepfm, label: buy}", end=nth_day(6))
    assert (
        row_counts["buy"] == once(late, [0, 2]) and f"{nth_day(1)} has expired or was built" in capsys.readouterr().err
    )


def test_gc_keeps_the_days_that_are_yet_to_be_learnt_and_the_quality_gate_counts_outcomes(late):
    late.fit("model={type: deepfm, label: buy}", end=nth_day(7))
    assert late.gc("retention.days=1")["expired_days"] == [nth_day(0), nth_day(1), nth_day(2)]
    assert late.fit("model={type: deepfm, label: buy}")["trained_rows"] == 2 * ROWS

    manifests, last = late.store.manifests(), late.manifest(nth_day(DAYS - 1))
    assert find_faults(last.day, manifests, QualitySpec(), late.load().data, {}, []) == []
    few = last.outcomes["buy"].model_copy(update={"events": (np.array(last.outcomes["buy"].events) // 10).tolist()})
    manifests[last.day] = last.model_copy(update={"outcomes": {"buy": few}})
    assert "of buy have arrived" in find_faults(last.day, manifests, QualitySpec(), late.load().data, {}, [])[0]


def test_it_is_too_early_until_a_window_has_closed_and_the_stream_refuses(late):
    with pytest.raises(RecmillError, match="No window of buy has closed before the holdout"):
        late.train("model={type: deepfm, label: buy}", end=nth_day(3))
    with pytest.raises(RecmillError, match="The stream cannot use the outcome buy"):
        commands.stream(late.load("stream={brokers: unused, topic: views}"))
    assert check_pipeline(late.load())["rows"] == ROWS
    with pytest.raises(RecmillError, match='no column "views", which outcomes.buy.key needs'):
        check_pipeline(late.load("outcomes.buy.key={view: views}"))
