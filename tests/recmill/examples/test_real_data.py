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
from tests.support.commands import recmill_command
from tests.support.paths import ROOT
from tests.support.project import Project
from tests.support.zch_oracle import assert_torchrec_agrees

pytestmark = [pytest.mark.slow, pytest.mark.lengthy]


def run(folder, data, pipeline, *arguments):
    folder.mkdir(exist_ok=True)
    project = Project(folder)
    shutil.copytree(
        data, folder, dirs_exist_ok=True, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("store*", "ml*")
    )
    folder.chmod(0o700)
    project.path.write_text(pipeline)
    done = recmill_command("run", project.path, "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return project, json.loads(done.stdout)


def example(name, folder):
    return copy_example_pipeline(name, folder / "example").read_text()


def predicted(project, source):
    done = recmill_command("predict", project.path, "--input", source, "--output", project.folder / "scores.parquet")
    assert done.returncode == 0, done.stderr
    return pq.read_table(project.folder / "scores.parquet")


def test_the_readmes_pipeline_on_movietweetings(real_data, tmp_path):
    pipeline = re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    project, result = run(tmp_path / "whole", real_data("movietweetings"), pipeline)
    assert result["metrics"]["auc"] >= 0.76
    assert len(predicted(project, project.write("new.csv", "user,movie\n1,1074638\n"))) == 1

    # Without its history, rows of the past can be scored too.
    project, result = run(tmp_path, real_data("movietweetings"), re.sub(r"  seen: .*\n", "", pipeline))
    assert (result["trained_rows"], result["eval_rows"]) == (81_359, 18_641)
    assert min(assert_torchrec_agrees(project, "movie")) > 1000

    lines = (tmp_path / "ratings.dat").read_text().splitlines(keepends=True)
    holdout = project.write("holdout.dat", "".join(line for line in lines if int(line.split("::")[3]) >= 1_375_488_000))
    expected = project.holdout_scores(result).sort_by("__row_id")["score"]
    np.testing.assert_allclose(predicted(project, holdout)["score"], expected, rtol=0, atol=1e-5)


def test_the_movietweetings_example_reaches_its_auc(real_data, tmp_path):
    _, result = run(tmp_path, real_data("movietweetings"), example("movietweetings", tmp_path))
    assert result["eval_rows"] == 20_000
    assert result["metrics"]["auc"] >= 0.760


def test_the_kuairand_example_reaches_its_auc(real_data, tmp_path):
    project, result = run(tmp_path, real_data("kuairand"), example("kuairand", tmp_path))
    assert result["eval_rows"] == 43_268
    assert result["metrics"]["auc"] >= 0.732
    scored = project.holdout_scores(result)
    days = np.split(np.arange(len(scored)), [13_834, 13_834 + 13_687])
    expected = np.concatenate([scored.take(rows).sort_by("__row_id")["score"] for rows in days])
    np.testing.assert_allclose(
        predicted(project, tmp_path / "log/dt=2022-05-0[678]")["score"], expected, rtol=0, atol=1e-5
    )


def test_the_criteo_example_reaches_its_auc(real_data, tmp_path):
    project, result = run(tmp_path, real_data("criteo"), example("criteo", tmp_path), "--date", "2014-06-01")
    assert result["metrics"]["auc"] >= 0.72
    scores = predicted(project, tmp_path / "train.t*")["score"][-result["eval_rows"] :]
    np.testing.assert_allclose(scores, project.holdout_scores(result)["score"], rtol=0, atol=1e-5)


@pytest.fixture
def in_session(spark, real_data, tmp_path):
    """An example among its data, with its features built."""

    def built(name, **days):
        project = Project(tmp_path)
        project.path.unlink()
        file = copy_example_with_data(name, real_data(name.partition("_")[0]), tmp_path)
        project.configure(**yaml.safe_load(file.read_text())).fg(**days)
        return project

    return built


def test_movielens_reaches_the_published_figures(in_session):
    project = in_session("movielens", day="2003-02-28")
    assert project.manifest("2003-02-28").rows == 739_012
    for kind in ("deepfm", "dcn_v2"):
        assert project.train(f"model.type={kind}", restart=True)["metrics"]["auc"] >= 0.897


def test_dssm_beats_the_published_bpr_on_movielens(spark, real_data, tmp_path):
    (found,) = retrieval.train_models(
        real_data("movielens"), tmp_path, ["dssm"], ["train.epochs=3", "features.seen.length=1"]
    )
    assert found["rows"] == 834_449
    assert found["recall_at_10"] > 0.1725 and found["ndcg_at_10"] > 0.2407


def test_three_tasks_on_kuairand_beat_logistic_regression(in_session):
    metrics = in_session("kuairand_tasks").train("train.score_days=false")["metrics"]
    assert metrics["auc/click"] >= 0.742 and metrics["auc/long_view"] > 0.7285 and metrics["auc/like"] > 0.7830


def test_rates_on_movietweetings_beat_logistic_regression(in_session):
    assert in_session("movietweetings_rates").train("train.score_days=false")["metrics"]["auc"] > 0.7685
