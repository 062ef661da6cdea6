"""`recmill init` drafts a pipeline that works from a sample of data."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from recmill import RecmillError
from recmill.api.check import check_pipeline
from recmill.drafting.from_sample import draft_pipeline
from tests.support.project import DAY1, DAY1_START, Project


def messy_table():
    rng = np.random.default_rng(0)
    liked = rng.integers(2, size=400)
    return pa.table(
        {
            "Event Id": [f"e{n}" for n in range(400)],
            "userid": rng.integers(30, size=400),
            "film": [f"{n:04d}" for n in rng.integers(20, size=400)],
            "genres": ["|".join(rng.choice(list("abcde"), 2)) for _ in range(400)],
            "price (€)": rng.random(400).round(2) * 50,
            "country": ["de"] * 400,
            "watch_time": liked * (1 + rng.random(400)),
            "like": pa.array(liked, mask=rng.random(400) < 0.05),
            "is_shared": rng.integers(2, size=400),
            "created at": DAY1_START + rng.integers(3 * 86_400, size=400),
        }
    )


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_a_draft_finds_what_each_column_is(tmp_path, form):
    project = Project(tmp_path)
    table = messy_table()
    path = project.write("my data", table if form == "parquet" else "\n".join(map(json.dumps, table.to_pylist())))
    if form == "csv":
        csv.write_csv(table, path, csv.WriteOptions(delimiter=";"))
    with pytest.raises(RecmillError, match="exists already"):
        draft_pipeline(str(path), project.path, None, None)
    project.path.unlink()
    result = draft_pipeline(str(path), project.path, None, None)
    assert (result["label"], result["time"]) == ("like", "created at")
    features = project.load().data.features
    assert {name: feature.type for name, feature in features.items()} == {
        "userid": "id",
        "film": "id",
        "genres": "id",
        "price": "raw",
    }
    assert features["genres"].separator == "|"
    assert (
        "left out, as it predicts the label almost perfectly (AUC 1.000), and so may leak it"
        in project.path.read_text()
    )
    assert check_pipeline(project.load())["warnings"] == []


@pytest.mark.slow
@pytest.mark.parametrize("header", [True, False])
def test_a_draft_runs(project, header):
    table = messy_table() if header else messy_table().select(["price (€)", "like"])
    csv.write_csv(table, project.folder / "log.csv", csv.WriteOptions(include_header=header))
    project.path.unlink()
    draft_pipeline(str(project.folder / "log.csv"), project.path, None, None)
    project.fg(day=None if header else DAY1)
    result = project.train()
    assert result["trained_rows"] + result["eval_rows"] == len(table["like"].drop_null())


def test_a_draft_of_an_untidy_export_passes_its_check(tmp_path):
    rows = [f"1/3/2025,{n % 7},{'?' if n == 3 else n / 8},{'NA' if n == 5 else n % 2}\n" for n in range(60)]
    project = Project(tmp_path)
    project.path.unlink()
    path = project.write("log.csv", "Report,,,\n,,,\ndate,visitorid,price,click\n" + "".join(rows))
    assert draft_pipeline(str(path), project.path, None, None)["features"] == ["visitorid"]
    assert all(hint in project.path.read_text() for hint in ('numbers and "?"', "source.time_format", "type: id, zch"))
    assert check_pipeline(project.load())["rows"] == 59


def test_a_draft_follows_the_offset_leaves_out_a_strong_leak_and_hints_at_free_text(tmp_path, capsys):
    rng = np.random.default_rng(1)
    clicked = rng.integers(2, size=480)
    project = Project(tmp_path)
    project.path.unlink()
    table = pa.table(
        {
            "ts": [f"{DAY1}T{row // 20:02}:00:00-05:00" for row in range(480)],
            "query": rng.choice(["red shoes", "green tea pot", "jam"], 480),
            "device": rng.choice(["phone", "tablet"], 480),
            "dwell": rng.exponential(np.where(clicked, 60, 5)),
            "clicked": clicked,
        }
    )
    csv.write_csv(table, tmp_path / "log.csv")
    result = draft_pipeline(str(tmp_path / "log.csv"), project.path, None, None)
    assert (result["days"]["first"], result["days"]["last"], result["features"]) == (DAY1, DAY1, ["query", "device"])
    printed = capsys.readouterr().err
    assert "the times end in -05:00" in printed and "dwell is left out, as it predicts the label far better" in printed
    hinted = [line.split(":")[0].strip() for line in project.path.read_text().splitlines() if 'separator: " "' in line]
    assert hinted == ["query"]
    checked = check_pipeline(project.load("features.dwell={type: raw}"))
    assert checked["days"] == result["days"]
    (warning,) = checked["warnings"]
    assert warning.startswith("dwell alone predicts the label clicked far better than the other features")
