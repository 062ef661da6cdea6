"""The shipped examples, and the README's, through the command line on public data."""

import json
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from benchmarks import retrieval
from benchmarks.quality import copy_example_with_data
from recmill.examples.pipeline_files import copy_example_pipeline
from tests.support.commands import recmill_in_fork
from tests.support.paths import ROOT
from tests.support.project import Project
from tests.support.zch_oracle import assert_torchrec_agrees

pytestmark = [pytest.mark.slow, pytest.mark.lengthy]


def run_on_data(folder, data, pipeline, *arguments):
    """Runs `recmill run` on a copy of `data` with the pipeline text. Returns the project and the JSON result."""
    folder.mkdir(exist_ok=True)
    project = Project(folder)
    shutil.copytree(
        data, folder, dirs_exist_ok=True, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("store*", "ml*")
    )
    folder.chmod(0o700)
    project.path.write_text(pipeline)
    process = recmill_in_fork("run", project.path, "--json", *arguments)
    assert process.returncode == 0, process.stderr
    return project, json.loads(process.stdout)


def example_text(name, folder):
    return copy_example_pipeline(name, folder / "example").read_text()


def predict(project, source):
    process = recmill_in_fork("predict", project.path, "--input", source, "--output", project.folder / "scores.parquet")
    assert process.returncode == 0, process.stderr
    return pq.read_table(project.folder / "scores.parquet")


def test_the_readmes_pipeline_on_movietweetings(real_data, tmp_path):
    pipeline = re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    project, result = run_on_data(tmp_path / "whole", real_data("movietweetings"), pipeline)
    assert result["metrics"]["auc"] >= 0.76
    assert len(predict(project, project.write("new.csv", "user,movie\n1,1074638\n"))) == 1

    # Without its history, rows of the past can be scored too.
    project, result = run_on_data(tmp_path, real_data("movietweetings"), re.sub(r"  seen: .*\n", "", pipeline))
    assert (result["trained_rows"], result["eval_rows"]) == (81_359, 18_641)
    assert min(assert_torchrec_agrees(project, "movie")) > 1000

    lines = (tmp_path / "ratings.dat").read_text().splitlines(keepends=True)
    holdout = project.write("holdout.dat", "".join(line for line in lines if int(line.split("::")[3]) >= 1_375_488_000))
    expected = project.holdout_scores(result).sort_by("__row_id")["score"]
    np.testing.assert_allclose(predict(project, holdout)["score"], expected, rtol=0, atol=1e-5)


def test_the_movietweetings_example_reaches_its_auc(real_data, tmp_path):
    _, result = run_on_data(tmp_path, real_data("movietweetings"), example_text("movietweetings", tmp_path))
    assert result["eval_rows"] == 20_000
    assert result["metrics"]["auc"] >= 0.760


def test_the_kuairand_example_reaches_its_auc(real_data, tmp_path):
    project, result = run_on_data(tmp_path, real_data("kuairand"), example_text("kuairand", tmp_path))
    assert result["eval_rows"] == 43_268
    assert result["metrics"]["auc"] >= 0.732
    scored = project.holdout_scores(result)
    row_indices_by_day = np.split(np.arange(len(scored)), [13_834, 13_834 + 13_687])
    expected = np.concatenate(
        [scored.take(row_indices).sort_by("__row_id")["score"] for row_indices in row_indices_by_day]
    )
    np.testing.assert_allclose(
        predict(project, tmp_path / "log/dt=2022-05-0[678]")["score"], expected, rtol=0, atol=1e-5
    )


def test_the_criteo_example_reaches_its_auc(real_data, tmp_path):
    project, result = run_on_data(
        tmp_path, real_data("criteo"), example_text("criteo", tmp_path), "--date", "2014-06-01"
    )
    assert result["metrics"]["auc"] >= 0.72
    scores = predict(project, tmp_path / "train.t*")["score"][-result["eval_rows"] :]
    np.testing.assert_allclose(scores, project.holdout_scores(result)["score"], rtol=0, atol=1e-5)


@pytest.fixture
def build_example(spark, real_data, tmp_path):
    """A function that copies an example beside its data, builds its features in this process and returns it."""

    def build(name, **days):
        project = Project(tmp_path)
        project.path.unlink()
        file = copy_example_with_data(name, real_data(name.partition("_")[0]), tmp_path)
        project.configure(**yaml.safe_load(file.read_text())).fg(**days)
        return project

    return build


def test_movielens_reaches_the_published_figures(build_example):
    project = build_example("movielens", day="2003-02-28")
    assert project.manifest("2003-02-28").rows == 739_012
    for kind in ("deepfm", "dcn_v2"):
        assert project.train(f"model.type={kind}", restart=True)["metrics"]["auc"] >= 0.897


def test_dssm_beats_the_published_bpr_on_movielens(spark, real_data, tmp_path):
    (result,) = retrieval.train_models(
        real_data("movielens"), tmp_path, ["dssm"], ["train.epochs=3", "features.seen.length=1"]
    )
    assert result["rows"] == 834_449
    assert result["recall_at_10"] > 0.1725 and result["ndcg_at_10"] > 0.2407


def test_three_tasks_on_kuairand_beat_logistic_regression(build_example):
    metrics = build_example("kuairand_tasks").train("train.score_days=false")["metrics"]
    assert metrics["auc/click"] >= 0.742 and metrics["auc/long_view"] > 0.7285 and metrics["auc/like"] > 0.7830


def test_rates_on_movietweetings_beat_logistic_regression(build_example):
    assert build_example("movietweetings_rates").train("train.score_days=false")["metrics"]["auc"] > 0.7685
