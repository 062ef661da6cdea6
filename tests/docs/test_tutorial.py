"""The tutorial, from its first command to its last. `recmill data get` finds its files there, and downloads nothing."""

import re
import shutil

import numpy as np
import pytest

from tests.docs.pages import DOCS
from tests.docs.running import run_page
from tests.docs.shown_output import has_figures

pytestmark = pytest.mark.slow

END_OF_LAST_DAY = 1_377_993_600  # 1 September 2013
DAY_SECONDS = 86_400


def simulate_movietweetings(folder, days=12, daily_rows=1_000, users=200, movies=60):
    """Writes simulated files in MovieTweetings' format, ending on the tutorial's last day."""
    rng = np.random.default_rng(0)
    rows = days * daily_rows
    user, movie = rng.integers(users, size=rows), rng.integers(movies, size=rows)
    taste = rng.normal(size=users)[user] + rng.normal(size=movies)[movie] + rng.normal(size=rows)
    rating = np.clip(np.round(7.5 + taste), 1, 10).astype(int)
    time = np.linspace(END_OF_LAST_DAY - days * DAY_SECONDS, END_OF_LAST_DAY - 1, rows).astype(int)
    folder.mkdir()
    (folder / "ratings.dat").write_text("".join(map("{}::{:07}::{}::{}\n".format, user, movie, rating, time)))
    genres = rng.choice(["Drama", "Comedy", "Crime|Drama"], movies)
    (folder / "movies.dat").write_text("".join(map("{:07}::A film (2013)::{}\n".format, range(movies), genres)))


def test_the_tutorial_runs_on_simulated_ratings(tmp_path):
    simulate_movietweetings(tmp_path / "download")
    shown_and_real = run_page(DOCS / "tutorial.md", tmp_path)
    answers = [output for fence, output in shown_and_real if fence.language == "json"]
    assert [re.search(r'"version":(\d+)', answer)[1] for answer in answers] == ["1", "1", "2"]


@pytest.mark.lengthy
def test_the_tutorial_shows_the_figures_of_the_real_ratings(real_data, tmp_path):
    (tmp_path / "download").mkdir()
    for name in ("ratings.dat", "movies.dat"):
        shutil.copyfile(real_data("movietweetings") / name, tmp_path / "download" / name)
    shown_and_real = run_page(DOCS / "tutorial.md", tmp_path)
    lines = [(line, output) for fence, output in shown_and_real for line in fence.text.splitlines()]
    assert [line for line, output in lines if not has_figures(line, output)] == []
