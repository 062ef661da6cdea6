"""The model that the tests of scoring share."""

import shutil

import pyarrow.parquet as pq
import pytest

import recmill
from recmill.api import commands
from tests.support.project import DAY4, Project


@pytest.fixture(scope="module")
def scored_shop(shared_shop, build_once):
    """A project with a champion but no store or source, its raw holdout, and the trainer's score for each row."""

    def build(folder):
        project = shared_shop.copy_to(folder)
        scores = project.holdout_scores(project.train()).sort_by("__row_id")
        commands.promote(project.load())
        pq.write_table(scores, folder / "holdout_scores.parquet")
        pq.write_table(pq.read_table(folder / f"events/{DAY4}"), folder / "raw_rows.parquet")
        shutil.rmtree(folder / "store")
        shutil.rmtree(folder / "events")
        (folder / "items.csv").unlink()

    folder = build_once("scored_shop", build)
    scores = pq.read_table(folder / "holdout_scores.parquet")["score"].to_numpy()
    return Project.from_folder(folder), pq.read_table(folder / "raw_rows.parquet"), scores


@pytest.fixture(scope="module")
def model(scored_shop):
    return recmill.load_model("models:/test@champion", scored_shop[0].load().tracking_uri)
