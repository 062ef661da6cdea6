"""Bad rows fail the job, or up to `source.max_rejects` are set aside with their reasons."""

import json

import pyarrow.parquet as pq
import pytest

from features.runtime.errors import RecmillError
from tests.support.project import DAY1, DAY2

GOOD_LINE = f"{DAY1} 10:00,a,1,2.5,1\n"
# By line number: the line, and part of the reason for rejecting it.
BAD_LINES = {
    3: (f"{DAY1} 09:00,a,1\n", "3 values where there are 5"),
    4: ("03/04/2025,a,1,1,1\n", "column ts: values are not times"),
    5: (",a,1,1,1\n", "rows have no time"),
    6: (f"{DAY1} 09:00,a,many,1,1\n", "column size: values are not numbers"),
    7: (f"{DAY1} 09:00,a,1,cheap,1\n", "column price: values are not numbers"),
    8: (f"{DAY1} 09:00,a,1,1,\n", "label click"),
}


@pytest.mark.slow
def test_bad_rows_fail_the_day_or_are_all_accounted_for(project, capsys):
    lines = [
        "ts,user,size,price,clicked\n",
        GOOD_LINE,
        *(line for line, _ in BAD_LINES.values()),
        *[GOOD_LINE] * 5,
        GOOD_LINE.replace(DAY1, DAY2),
    ]
    project.write("log.csv", "".join(lines))
    features = {"price": {"type": "raw", "normalizer": "minmax"}, "before": {"type": "count", "by": "user"}}
    project.configure(source={"path": "log.csv", "time": "ts", "where": "size > 0"}, features=features)
    with pytest.raises(RecmillError, match="log.csv, line 3: 3 values"):
        project.fg()
    with pytest.raises(RecmillError, match=f"{DAY1}: 6 of 12 rows are bad.*For example: .*log.csv, "):
        project.fg("source.max_rejects=0.49")
    assert project.store_snapshot() is None

    project.fg("source.max_rejects=0.5")
    assert "6 bad rows" in capsys.readouterr().err
    manifest = project.manifest(DAY1)
    rejects = pq.read_table(project.folder / "store/rejects").sort_by("place").to_pylist()
    assert (manifest.source_rows, manifest.rows, manifest.rejected, project.manifest(DAY2).rejected) == (12, 6, 6, 0)
    assert [reject["place"] for reject in rejects] == [f"line {line}" for line in BAD_LINES]
    assert all(reason in reject["reason"] for reject, (_, reason) in zip(rejects, BAD_LINES.values(), strict=True))
    assert json.loads(rejects[4]["record"])["price"] == "cheap"
    assert (project.stored_columns()["price"], project.stored_columns(DAY2)["before"]) == (
        [0] * 7,
        [6],
    )  # none was fitted on or counted

    project.write("log.csv", lines[0] + GOOD_LINE)
    project.fg(day=DAY1)
    assert not list(project.folder.glob("store/rejects/*/*"))


def test_a_broken_json_line_is_rejected(project):
    project.write(f"events/{DAY1}/log", '{"user": 1, "clicked": 1}\n{"user": 2, "cli\n{"user": 3, "clicked": 0}\n')
    project.fg("source.max_rejects=0.4")
    assert (project.stored_columns()["click"], project.manifest(DAY1).rejected) == ([1, 0], 1)


def test_a_row_that_only_a_fit_or_a_look_back_refuses_is_rejected_too(project):
    rows = [("1", "0"), ("2", "10"), ("oops", "7"), ("4", "1000|2000"), ("5", "5")]
    project.write_events(DAY1, user=["a"] * 5, amount=[row[0] for row in rows], x=[row[1] for row in rows])
    spent = {"type": "sum", "input": "amount", "by": "user", "refresh": "event", "ties": "source_order"}
    x = {"type": "raw", "separator": "|", "normalizer": "minmax"}
    project.configure(features={"spent": spent, "x": x}).fg("source.max_rejects=0.4")
    assert (project.stored_columns()["spent"], project.stored_columns()["x"], project.manifest(DAY1).rejected) == (
        [0, 1, 3],
        [0, 1, 0.5],
        2,
    )
