"""Fitting vocabularies, normalizers and boundaries on Spark."""

from collections import Counter

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from spark_jobs.stages.fit import days_before_holdout
from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, DAY4

FEATURES = {
    "word": {"type": "id", "vocab": {"size": 5, "min_count": 2}},
    "z": {"type": "raw", "input": "x", "normalizer": "zscore"},
    "unit": {"type": "raw", "input": "x", "normalizer": "minmax"},
    "quartile": {"type": "raw", "input": "x", "quantiles": 4},
    "crossed": {"type": "combo", "input": ["quartile", "word"], "vocab": {"size": 3}},
    "earlier": {"type": "count", "by": "word", "refresh": "event", "quantiles": 2},
    "words": {"type": "history", "input": "word", "by": "word", "length": 1, "refresh": "event"},
}


def fit_of(project, day):
    return project.store.read_fit(project.manifest(day).fit)


@pytest.mark.slow
def test_values_come_from_the_days_before_the_holdout_and_stay_until_a_refit(project):
    rng = np.random.default_rng(0)
    columns_by_day = {}
    for day_number, day in enumerate((DAY1, DAY2, DAY3, DAY4)):
        columns_by_day[day] = {
            "word": (rng.zipf(1.5, 200) + 10 * day_number).astype(str),
            "x": rng.normal(1e6 + 50 * day_number, 3, 200),
        }
    project.configure(source={"path": "events/{dt}", "time": "ts"}, features=FEATURES)
    for day_number, day in enumerate((DAY1, DAY2, DAY3)):
        project.write_events(day, ts=DAY1_START + 86_400 * day_number + np.arange(200), **columns_by_day[day])
    project.fg()

    record = fit_of(project, DAY3)
    x = np.append(columns_by_day[DAY1]["x"], columns_by_day[DAY2]["x"])
    counts = Counter([*columns_by_day[DAY1]["word"], *columns_by_day[DAY2]["word"]])
    values = record.values
    assert (str(record.start), str(record.end)) == (DAY1, DAY2)
    assert values["word"].words == sorted(counts, key=lambda word: (-counts[word], word))[:5]
    assert values["quartile"].boundaries == np.sort(x)[[100, 200, 300]].tolist()
    stored = {name: column[:400] for name, column in project.stored_columns().items()}
    np.testing.assert_allclose(stored["z"], (x - x.mean()) / x.std(), atol=1e-5)
    np.testing.assert_allclose(stored["unit"], (x - x.min()) / np.ptp(x), atol=1e-6)
    assert Counter(stored["crossed"]).keys() == {1, 2, 3, 4}  # the unknown row and three words
    assert np.mean(stored["earlier"]) == pytest.approx(0.5, abs=0.02)  # half in bucket 0 and half in bucket 1
    assert all(history in ([], [word]) for history, word in zip(stored["words"], stored["word"], strict=True))

    project.write_events(DAY4, ts=DAY1_START + 86_400 * 3 + np.arange(200), **columns_by_day[DAY4])
    project.fg()
    assert fit_of(project, DAY4) == record
    project.fg("features.unit.normalizer=zscore", rebuild=True)
    assert fit_of(project, DAY4).values == values | {"unit": values["z"]}

    project.fg(f"fit.start={DAY4}", f"fit.end={DAY4}", refit=True)
    refitted = fit_of(project, DAY1)
    # This is the store's third fit: the changed normalizer made the second.
    assert (refitted.number, refitted.values["unit"].normalizer.min) == (3, columns_by_day[DAY4]["x"].min())
    before = project.store_snapshot()
    with pytest.raises(RecmillError, match="No files for .* to fit on"):
        project.fg("fit.start=2030-01-01", refit=True)
    assert project.store_snapshot() == before


@pytest.mark.parametrize(
    ("holdout", "day_count"), [("1d", 3), ("3d", 1), ("2h", 3), ("25h", 2), ("25%", 3), ("30%", 2), ("0d", 4)]
)
def test_by_default_the_fit_takes_the_days_before_the_holdout(holdout, day_count):
    row_counts = {np.datetime64(day).item(): 10 for day in (DAY1, DAY2, DAY3, DAY4)}
    assert days_before_holdout(row_counts, holdout) == list(row_counts)[:day_count]


def test_features_that_share_a_table_are_fitted_together(project):
    project.write_events(DAY1, a=["x", "y", "y"], b=["z", "z", "z"])
    project.configure(
        features={"a": {"type": "id", "vocab": {"size": 9}}, "b": {"type": "id", "embedding_name": "a"}}
    ).fg()
    # Words get rows from 2 on, the most frequent first: z, y, x.
    assert (project.stored_columns()["a"], project.stored_columns()["b"]) == ([4, 3, 3], [2, 2, 2])
