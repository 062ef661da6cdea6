"""Where Spark has no share in the rows, they are read once. Spark's own way is the oracle."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from features.runtime.errors import RecmillError
from spark_jobs.feature_job import inputs
from tests.support.project import DAY1, DAY2, MIDNIGHT, Project

FEATURES = {"user": {"type": "id", "zch": {"size": 64}}, "price": {"type": "raw"}}
CSV = "user,price,clicked,ts\n" + "".join(f"u{n % 5},{n},{n % 3},{MIDNIGHT + 40 - n}\n" for n in range(40))
TYPED = {"user": ["a", None, "b"], "price": [1.5, 2, None], "ts": [MIDNIGHT] * 3}
SOURCES = {
    "text": CSV,
    "bad rows": CSV + f"a,dear,1,{MIDNIGHT}\nb,1\nc,1,maybe,{MIDNIGHT}\nd,1,1,soon\ne,1,,{MIDNIGHT}\n",
    "flags": TYPED | {"clicked": [True, False, True]},
    "floats": TYPED | {"clicked": pa.array([0.1, 2, -3], pa.float32())},
    "large integers": TYPED | {"clicked": [2**62 + 1, 0, -1]},
}


@pytest.mark.parametrize("form", SOURCES)
def test_it_stores_what_sparks_selection_does(spark, tmp_path, monkeypatch, form):
    found, selections = [], []

    def select(*arguments, real=inputs.select_rows):
        selections.append(real(*arguments))
        return selections[-1]

    monkeypatch.setattr(inputs, "select_rows", select)
    for folder, where in (("direct", {}), ("by spark", {"where": "1 = 1"})):
        (tmp_path / folder).mkdir()
        source = {"path": "events/{dt}", "time": "ts", "max_rejects": 0.2} | where
        project = Project(tmp_path / folder).configure(source=source, features=FEATURES)
        project.write(f"events/{DAY1}/part", SOURCES[form])
        project.fg()
        rejects = [row for file in project.folder.glob("store/rejects/*/*") for row in pq.read_table(file).to_pylist()]
        told = sorted((row["place"], row["reason"], row["record"]) for row in rejects)
        found.append((project.rows(), project.manifest(DAY1).source_rows, told))
    assert [bool(each.direct_reader) for each in selections] == [True, False]
    assert found[0] == found[1]
    assert len(found[0][2]) == 5 * (form == "bad rows")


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
