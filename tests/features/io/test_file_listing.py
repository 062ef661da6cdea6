"""A path names the right files, and those that cannot be read rightly are refused."""

import json
from datetime import date

import pytest

from features.io.file_listing import list_files, matching_files
from features.runtime.errors import RecmillError


def test_a_pattern_finds_data_files_and_their_days(write, tmp_path):
    for name in (
        "dt=2025-03-01/a.csv",
        "dt=2025-03-01/_SUCCESS",
        "dt=2025-03-01/.a.crc",
        "dt=20250302/h=1/b.csv",
        "x.txt",
    ):
        write(f"logs[1]/{name}", "data")

    def names_and_days(pattern):
        return [(file.name, file.day) for file in list_files(f"{tmp_path}/logs[1]/{pattern}", "path")]

    first, second = "dt=2025-03-01/a.csv", "dt=20250302/h=1/b.csv"
    assert names_and_days("dt={dt}") == [(first, date(2025, 3, 1)), (second, date(2025, 3, 2))]
    assert names_and_days("**/*.csv") == [(first, None), (second, None)]
    assert names_and_days("x.txt") == [("x.txt", None)]
    assert len(names_and_days("")) == 3
    with pytest.raises(RecmillError, match='y.txt does not exist. Did you mean "x.txt"'):
        names_and_days("y.txt")
    with pytest.raises(RecmillError, match="no file with data matches"):
        names_and_days("day={dt}")


@pytest.mark.parametrize("scheme", ["http", "https", "fsspec+http"])
def test_http_is_refused_without_showing_the_address(scheme):
    for find in (list_files, matching_files):
        with pytest.raises(RecmillError, match="source.path: files are not read over HTTP. Download") as refusal:
            find(f"{scheme}://127.0.0.1:9/log.csv?token=secret", "source.path")
        assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00000000000000000000.json", "a Delta Lake"),
        ("metadata/00001-a.metadata.json", "an Iceberg"),
        (".hoodie/hoodie.properties", "a Hudi"),
    ],
)
def test_the_files_of_a_table_format_are_refused_however_they_are_named(write, tmp_path, log, name):
    write("lake/events/data/dt=2025-03-01/a.parquet", {"user": [1]})
    write(f"lake/events/{log}", json.dumps({}))
    inside = ["", "/data", "/data/dt={dt}", "/**/*.parquet", "/data/dt=2025-03-01/a.parquet"]
    for path in ["lake", "lake/*/data", *(f"lake/events{rest}" for rest in inside)]:
        with pytest.raises(RecmillError, match=f"--input: .*lake/events is {name} table"):
            list_files(f"{tmp_path}/{path}", "--input")
    write("lake/events2/a.parquet", {"user": [1]})
    write("lake/events2/metadata/notes.txt", "no table")
    assert len(list_files(f"{tmp_path}/lake/*/a.parquet", "--input")) == 1
