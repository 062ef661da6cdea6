"""Files are read directly when no SQL selects their rows. The oracle is the same job with Spark's selection."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from features.runtime.errors import RecmillError
from spark_jobs.feature_job import inputs
from tests.support.project import DAY1, DAY1_START, DAY2, Project

FEATURES = {"user": {"type": "id", "zch": {"size": 64}}, "price": {"type": "raw"}}
CSV = "user,price,clicked,ts\n" + "".join(f"u{n % 5},{n},{n % 3},{DAY1_START + 40 - n}\n" for n in range(40))
BAD_ROWS = f"a,dear,1,{DAY1_START}\nb,1\nc,1,maybe,{DAY1_START}\nd,1,1,soon\ne,1,,{DAY1_START}\n"
TYPED_LABELS = {
    "flags": [True, False, True],
    "floats": pa.array([0.1, 2, -3], pa.float32()),
    "large_integers": [2**62 + 1, 0, -1],
}


def build_both_ways(folder, monkeypatch, days, labels):
    """Builds `days`, a dict from day to file content, directly and through Spark, and asserts that the stores agree.

    Returns the rejected rows.
    """
    selections = []
    select_rows = inputs.select_rows

    def record_selection(*arguments):
        selections.append(select_rows(*arguments))
        return selections[-1]

    def build(name, **options):
        (folder / name).mkdir()
        source = {"path": "events/{dt}", "time": "ts", "max_rejects": 0.2} | options
        project = Project(folder / name).configure(source=source, features=FEATURES, labels=labels)
        for day, content in days.items():
            project.write(f"events/{day}/part", content)
        project.fg()
        rejects = [
            (file.parent.name, row["place"], row["reason"], row["record"])
            for file in project.folder.glob("store/rejects/*/*")
            for row in pq.read_table(file).to_pylist()
        ]
        source_rows = [project.manifest(day).source_rows for day in days]
        return {"rows": project.stored_columns(), "source_rows": source_rows, "rejects": sorted(rejects)}

    monkeypatch.setattr(inputs, "select_rows", record_selection)
    direct = build("direct")
    assert direct == build("by spark", where="1 = 1")
    assert [bool(selection.direct_reader) for selection in selections] == [True, False]
    return direct["rejects"]


def test_text_and_its_bad_rows_are_stored_as_by_sparks_selection(tmp_path, monkeypatch):
    rejects = build_both_ways(tmp_path, monkeypatch, {DAY1: CSV, DAY2: CSV + BAD_ROWS}, {"click": "clicked"})
    assert [folder for folder, *_ in rejects] == [f"dt={DAY2}"] * 5


def test_typed_labels_are_stored_as_by_sparks_selection(tmp_path, monkeypatch):
    columns = {"user": ["a", None, "b"], "price": [1.5, 2, None], "ts": [DAY1_START] * 3} | TYPED_LABELS
    labels = {f"label_of_{name}": name for name in TYPED_LABELS}
    assert build_both_ways(tmp_path, monkeypatch, {DAY1: columns}, labels) == []


def test_a_file_needs_the_features_columns_only_if_it_has_rows(project):
    project.configure(source={"path": "events/{dt}"}, features=FEATURES)
    project.write(f"events/{DAY1}/a.csv", CSV)
    project.write(f"events/{DAY1}/b.csv", "user,clicked\n")
    project.fg()
    assert project.manifest(DAY1).rows == project.manifest(DAY1).source_rows == 40
    project.write(f"events/{DAY2}/a.csv", CSV)
    project.write(f"events/{DAY2}/b.csv", "user,clicked\nu1,1\n")
    with pytest.raises(RecmillError, match=r'b\.csv.*no column "price"'):
        project.fg()
