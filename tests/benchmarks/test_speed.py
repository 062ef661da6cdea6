"""The benchmark's own workings. No time is judged here."""

import json
import subprocess
import sys

import pytest

from benchmarks.speed.__main__ import console, report
from benchmarks.speed.simulated import rows_of
from benchmarks.speed.stages import Heat, as_fast, within
from tests.support.paths import ROOT


def figures(seconds, **more):
    return {"seconds": seconds, "fastest": seconds, "slowest": seconds, "memory": 1e9} | more


def test_the_rows_are_seeded():
    assert rows_of(1, 50, ragged=True).equals(rows_of(1, 50, ragged=True))
    assert not rows_of(1, 50).equals(rows_of(2, 50))


def test_a_ratio_is_against_the_faster_baseline_and_a_miss_is_said():
    heat = Heat("Some stage", 10, [], [as_fast(2.5, "slow", "quick"), within(1.3, "quick")])
    with console.capture() as shown:
        found = {"slow": figures(9), "quick": figures(4), "recmill": figures(2)}
        result = report(heat, found, figures(1, memory=5e8))
    assert list(result["aims"].values()) == [2, 0.5, 2]
    assert [line.split()[-1] for line in shown.get().splitlines()[-3:]] == ["MISSED)", "reached)", "MISSED)"]
    with pytest.raises(RuntimeError, match="same number of rows"):
        report(heat, {"quick": figures(1, rows=9), "recmill": figures(1, rows=10)}, None)


@pytest.mark.slow
def test_it_runs_as_a_command(tmp_path):
    command = [sys.executable, "-m", "benchmarks.speed", "startup", "--work", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    result = json.loads((tmp_path / "results.jsonl").read_text())
    assert result["figures"].keys() == {"--help", "a slip"}
    assert all(0 < own["fastest"] <= own["seconds"] <= own["slowest"] for own in result["figures"].values())
