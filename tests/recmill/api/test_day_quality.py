"""The quality gate holds training at a day whose data looks wrong."""

import json
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from features.columns.days import Days
from features.store.staleness import stale_days
from recmill.api import commands
from recmill.api.day_quality import accept, check_quality
from recmill.cli import app
from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, nth_day
from tests.support.simulated.shop import half_the_rows, spoil, with_column, write_day

DAY5, DAY6 = nth_day(4), nth_day(5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (half_the_rows, "751 rows, 50% of the usual 1,503 (quality.min_row_ratio)"),
        (lambda table: with_column(table, "price", pa.nulls(len(table), pa.float64())), "price is null in 100%"),
        (lambda table: with_column(table, "price", pc.multiply(table["price"], 100)), "price has drifted"),
        (lambda table: with_column(table, "user", pa.array(range(len(table)))), "of the ids of user have no row"),
        (lambda table: with_column(table, "user", pa.repeat("guest", len(table))), "user has drifted"),
        (lambda table: with_column(table, "clicked", pa.repeat(False, len(table))), "the mean of click is 0,"),
    ],
    ids=["rows", "nulls", "drift", "unknown", "one id", "label"],
)
def test_the_quality_gate_holds_training_until_the_day_is_mended(shop, change, fault):
    assert check_quality(shop.load(), Days.parse(start=DAY1))["passed"]
    restore_day = spoil(shop, DAY3, change)
    shop.fg(day=DAY3)
    command = CliRunner().invoke(app, ["quality", str(shop.path), "--date", DAY3, "--json"])
    assert command.exit_code == 3 and fault in " ".join(json.loads(command.stdout)["days"][DAY3]["faults"])
    assert check_quality(shop.load(), Days())["passed"]
    if change is half_the_rows:
        assert (shop.train()["held"], shop.status()["checkpoints"]["test"]["trained_to"]) == ([DAY3], DAY1)
        assert check_quality(shop.load("quality.min_row_ratio=0.4"), Days.parse(DAY3))["passed"]
        assert not check_quality(shop.load(), Days.parse(DAY3))["passed"]
        restore_day()
        shop.fg(day=DAY3)
        assert (shop.train()["held"], shop.status()["checkpoints"]["test"]["trained_to"]) == ([], DAY3)


@pytest.mark.slow
def test_run_holds_each_of_two_halved_days(shop):
    shop.configure(quality={}).train()
    for number in (4, 5):
        write_day(shop, number)
        spoil(shop, nth_day(number), half_the_rows)
    assert commands.run(shop.load(), Days())["held"] == [DAY5, DAY6]


@pytest.mark.slow
def test_a_day_declared_a_gap_is_left_out_of_point_in_time_features(project):
    features = {"user": {"type": "id", "zch": {"size": 64}}, "eager": {"type": "rate", "input": "click", "by": "user"}}
    project.configure(source={"path": "events/{dt}", "time": "ts"}, features=features)
    for number in range(3):
        write_day(project, number)
    spoil(project, DAY2, half_the_rows)
    project.fg()
    rates_with_day2 = project.stored_columns(DAY3)["eager"]
    skip_day2 = f"source.gaps={DAY2}"
    assert not check_quality(project.load(), Days.parse(DAY2))["passed"]

    assert project.fg(skip_day2, dry_run=True)["days"] == [DAY3]
    assert project.fg(skip_day2)["days"] == [DAY3] and not stale_days(project.store.manifests())
    project.gc(skip_day2)
    project.fg(skip_day2, "store=never")
    rates_without_day2 = pq.read_table(project.folder / f"never/features/dt={DAY3}")["eager"].to_pylist()
    assert project.stored_columns(DAY3)["eager"] == rates_without_day2 != rates_with_day2
    assert project.store.manifests()[date.fromisoformat(DAY2)].rows == 751 and project.fg(skip_day2)["days"] == []
    assert project.fg(skip_day2, dry_run=True)["days"] == []

    accept(project.load().data, Days.parse(DAY2))
    assert project.fg(dry_run=True)["days"] == [DAY2, DAY3]
    assert project.fg()["days"] == [DAY2, DAY3] and project.stored_columns(DAY3)["eager"] == rates_with_day2


def test_the_advice_on_a_short_last_day_names_the_time_zone(project, capsys):
    times = range(DAY1_START + 5 * 3600, DAY1_START + 53 * 3600, 300)  # two whole days at -05:00
    project.write("log.csv", "ts,user,clicked\n" + "".join(f"{time},a,{time // 300 % 2}\n" for time in times))
    project.configure(source={"path": "log.csv", "time": "ts"}).fg()
    assert not check_quality(project.load(), Days())["passed"]
    assert "Days begin at midnight in UTC" in capsys.readouterr().err
    project.fg("source.timezone=Etc/GMT+5", rebuild=True)
    assert {str(day): manifest.rows for day, manifest in project.store.manifests().items() if manifest.rows} == {
        DAY1: 288,
        DAY2: 288,
    }
