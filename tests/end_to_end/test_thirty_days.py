"""A month of `recmill run` with default settings, on simulated logs that arrive badly, beside one clean run."""

import os
import signal
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import recmill
from features.columns.days import Days
from recmill.api import commands
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.paths import ROOT
from tests.support.project import MIDNIGHT, Project, nth_day
from tests.support.simulated.shop import with_column

DAYS, ROWS, BATCH = 30, 1200, 256
BROKEN, MENDED = 13, 16
KILLED_BUILDING, KILLED_TRAINING = 8, 21
SECTIONS = {
    "source": {"path": "events/{dt}", "time": "ts", "keep": "event"},
    "features": {
        "user": {"type": "id", "zch": {"size": 256}},
        "item": {"type": "id", "zch": {"size": 128}},
        "price": {"type": "raw"},
        "visits": {"type": "count", "by": "user", "normalizer": "log1p"},
    },
}
TASTES, APPEAL = np.random.default_rng(0).normal(size=(2, 60))


def simulate(day):
    """A day's events, each with its true chance of a click."""
    rng = np.random.default_rng([1, day])
    user, item, price = rng.integers(60, size=ROWS), rng.integers(60, size=ROWS), rng.random(ROWS)
    chance = 1 / (1 + np.exp(price - TASTES[user] - APPEAL[item]))
    times = MIDNIGHT + day * 86_400 + np.sort(rng.choice(86_400, ROWS, replace=False))
    columns = {"event": day * ROWS + np.arange(ROWS), "ts": times, "user": user, "item": item, "price": price}
    return pa.table(columns | {"clicked": rng.random(ROWS) < chance, "chance": chance})


def deliveries():
    """By the day after which they arrive: files, each with its rows. Some days come in part, some rows days late."""
    rng, arriving = np.random.default_rng(2), defaultdict(dict)
    for day in range(DAYS):
        events, kind = simulate(day), rng.choice(["whole", "partial", "late"], p=[0.6, 0.2, 0.2])
        if day == BROKEN or day >= DAYS - 1:
            kind = "whole"
        on_time, delay = {"whole": (ROWS, 0), "partial": (ROWS // 12, 1), "late": (ROWS - 50, rng.integers(2, 5))}[kind]
        arriving[day][f"events/{nth_day(day)}/part.parquet"] = events[:on_time]
        if on_time < ROWS:
            arriving[min(day + delay, DAYS - 1)][f"events/{nth_day(day)}/rest.parquet"] = events[on_time:]
    name = f"events/{nth_day(BROKEN)}/part.parquet"
    arriving[MENDED][name] = sound = arriving[BROKEN][name]
    missing = pa.array(sound["user"].to_numpy(), mask=np.arange(ROWS) % 10 > 0)
    arriving[BROKEN][name] = with_column(sound, "user", missing)
    return arriving


def run_and_die(project, script, **environment):
    command = [sys.executable, "-m", f"tests.support.faults.{script}", "run", project.path]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr.decode()


@pytest.mark.slow
@pytest.mark.lengthy
def test_every_good_row_is_learnt_once_and_the_champion_is_sound(project, tmp_path_factory):
    project.configure(**SECTIONS)
    clean, arriving = Project(tmp_path_factory.mktemp("clean")).configure(**SECTIONS), deliveries()
    delays = [day - (int(name[15:17]) - 1) for day, files in arriving.items() for name in files if "rest" in name]
    assert delays.count(1) >= 3 and sum(delay > 1 for delay in delays) >= 3
    for day in range(DAYS):
        for name, rows in arriving[day].items():
            project.write(name, rows), clean.write(name, rows)
        if day < 2:  # a model needs a day to learn from, and one to be judged on
            continue
        if day == KILLED_BUILDING:
            run_and_die(project, "killed_job", DIE_AT_STEP="3")
        if day == KILLED_TRAINING:
            run_and_die(project, "failing_rank", FAULT=f"0:{checkpoint_records(project)[-1]['steps'] + 1}:kill")
        result = commands.run(project.load(), Days())
        if BROKEN <= day < MENDED:
            assert nth_day(BROKEN) in result["held"] and max(checkpoint_records(project)[-1]["trained"]) < nth_day(
                BROKEN
            )

    assert sorted(project.rows()["event"]) == list(range(DAYS * ROWS))
    assert checkpoint_records(project)[-1]["steps"] == (DAYS - 1) * -(-ROWS // BATCH)
    assert commands.run(clean.load(), Days())["trained_rows"] == (DAYS - 1) * ROWS
    assert_same_tensors(read_checkpoint(project), read_checkpoint(clean))

    assert (result["held"], result["champion"]) == ([], result["version"])
    tomorrow = simulate(DAYS)
    champion = recmill.load_model("models:/test@champion", project.load().tracking_uri)
    scores = champion.predict(tomorrow.select(["ts", "user", "item", "price"]))["score"].to_numpy()
    clicked = tomorrow["clicked"].to_numpy()
    assert roc_auc_score(clicked, scores) > roc_auc_score(clicked, tomorrow["chance"].to_numpy()) - 0.02
    assert scores.mean() == pytest.approx(clicked.mean(), abs=0.05)
