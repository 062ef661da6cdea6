"""A month of `recmill run` on late and broken logs, with killed jobs, gives the same model as one clean run."""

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
from tests.support.project import DAY1_START, Project, nth_day
from tests.support.simulated.shop import with_column

DAY_COUNT, DAY_ROWS, BATCH_SIZE = 30, 1200, 256
BROKEN_DAY, REPAIR_DAY = 13, 16  # days are numbered from 0
FG_KILLED_DAY, TRAINING_KILLED_DAY = 8, 21
SECTIONS = {
    "source": {"path": "events/{dt}", "time": "ts", "keep": "event"},
    "features": {
        "user": {"type": "id", "zch": {"size": 256}},
        "item": {"type": "id", "zch": {"size": 128}},
        "price": {"type": "raw"},
        "visits": {"type": "count", "by": "user", "normalizer": "log1p"},
    },
}
USER_BIAS, ITEM_BIAS = np.random.default_rng(0).normal(size=(2, 60))


def simulate_day(day):
    """A day's events, each with its true chance of a click."""
    rng = np.random.default_rng([1, day])
    user = rng.integers(60, size=DAY_ROWS)
    item = rng.integers(60, size=DAY_ROWS)
    price = rng.random(DAY_ROWS)
    chance = 1 / (1 + np.exp(price - USER_BIAS[user] - ITEM_BIAS[item]))
    times = DAY1_START + day * 86_400 + np.sort(rng.choice(86_400, DAY_ROWS, replace=False))
    columns = {"event": day * DAY_ROWS + np.arange(DAY_ROWS), "ts": times, "user": user, "item": item, "price": price}
    return pa.table(columns | {"clicked": rng.random(DAY_ROWS) < chance, "chance": chance})


def schedule_deliveries():
    """Returns {day number: {file name: rows}}, the files that arrive after each day.

    Some days arrive in two parts, and some rows are days late. BROKEN_DAY lacks most user ids until REPAIR_DAY.
    """
    rng = np.random.default_rng(2)
    files_by_arrival_day = defaultdict(dict)
    for day in range(DAY_COUNT):
        events = simulate_day(day)
        kind = rng.choice(["whole", "partial", "late"], p=[0.6, 0.2, 0.2])
        if day == BROKEN_DAY or day >= DAY_COUNT - 1:
            kind = "whole"
        on_time_count, delay = {
            "whole": (DAY_ROWS, 0),
            "partial": (DAY_ROWS // 12, 1),
            "late": (DAY_ROWS - 50, rng.integers(2, 5)),
        }[kind]
        files_by_arrival_day[day][f"events/{nth_day(day)}/part.parquet"] = events[:on_time_count]
        if on_time_count < DAY_ROWS:
            files_by_arrival_day[min(day + delay, DAY_COUNT - 1)][f"events/{nth_day(day)}/rest.parquet"] = events[
                on_time_count:
            ]
    name = f"events/{nth_day(BROKEN_DAY)}/part.parquet"
    files_by_arrival_day[REPAIR_DAY][name] = intact_events = files_by_arrival_day[BROKEN_DAY][name]
    mostly_null_users = pa.array(intact_events["user"].to_numpy(), mask=np.arange(DAY_ROWS) % 10 > 0)
    files_by_arrival_day[BROKEN_DAY][name] = with_column(intact_events, "user", mostly_null_users)
    return files_by_arrival_day


def run_until_killed(project, fault_module, **environment):
    """Runs `recmill run` under a module of tests/support/faults, which must kill it."""
    command = [sys.executable, "-m", f"tests.support.faults.{fault_module}", "run", project.path]
    process = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True)
    assert process.returncode == -signal.SIGKILL, process.stderr.decode()


@pytest.mark.slow
@pytest.mark.lengthy
def test_every_good_row_is_learnt_once_and_the_champion_is_sound(project, tmp_path_factory):
    project.configure(**SECTIONS)
    clean_project = Project(tmp_path_factory.mktemp("clean")).configure(**SECTIONS)
    files_by_arrival_day = schedule_deliveries()
    # name[15:17] is the day of the month in "events/2025-03-01/...".
    delays = [
        day - (int(name[15:17]) - 1) for day, files in files_by_arrival_day.items() for name in files if "rest" in name
    ]
    assert delays.count(1) >= 3 and sum(delay > 1 for delay in delays) >= 3
    for day in range(DAY_COUNT):
        for name, rows in files_by_arrival_day[day].items():
            project.write(name, rows)
            clean_project.write(name, rows)
        if day < 2:  # a model needs a day to learn from, and one to be judged on
            continue
        if day == FG_KILLED_DAY:
            run_until_killed(project, "killed_job", DIE_AT_STEP="3")
        if day == TRAINING_KILLED_DAY:
            run_until_killed(project, "failing_rank", FAULT=f"0:{checkpoint_records(project)[-1]['steps'] + 1}:kill")
        result = commands.run(project.load(), Days())
        if BROKEN_DAY <= day < REPAIR_DAY:
            assert nth_day(BROKEN_DAY) in result["held"]
            assert max(checkpoint_records(project)[-1]["trained"]) < nth_day(BROKEN_DAY)

    assert sorted(project.stored_columns()["event"]) == list(range(DAY_COUNT * DAY_ROWS))
    assert checkpoint_records(project)[-1]["steps"] == (DAY_COUNT - 1) * -(-DAY_ROWS // BATCH_SIZE)
    assert commands.run(clean_project.load(), Days())["trained_rows"] == (DAY_COUNT - 1) * DAY_ROWS
    assert_same_tensors(read_checkpoint(project), read_checkpoint(clean_project))

    assert (result["held"], result["champion"]) == ([], result["version"])
    tomorrow = simulate_day(DAY_COUNT)
    champion = recmill.load_model("models:/test@champion", project.load().tracking_uri)
    scores = champion.predict(tomorrow.select(["ts", "user", "item", "price"]))["score"].to_numpy()
    clicked = tomorrow["clicked"].to_numpy()
    assert roc_auc_score(clicked, scores) > roc_auc_score(clicked, tomorrow["chance"].to_numpy()) - 0.02
    assert scores.mean() == pytest.approx(clicked.mean(), abs=0.05)
