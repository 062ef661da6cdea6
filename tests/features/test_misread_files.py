"""Files that could be read as something else give the right rows, or a refusal that names the cause."""

import csv
import gzip
import io
import json
import tracemalloc
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from features.io import splits, text
from features.io.file_listing import list_files, matching_files
from features.io.formats import csv as delimited
from features.io.formats import json as json_records
from features.runtime.errors import RecmillError
from recmill import transform
from tests.features.test_reading import read
from tests.support.project import Project, hash_key

ZCH = {"type": "id", "zch": {"size": 8}}
LODZ = {"user": ["1"], "item": ["Łódź"]}
TEXTS = {
    "csv": "user,item\n1,Łódź\n",
    "json lines": '{"user": 1, "item": "Łódź"}\n',
    "json array": '[{"user": 1,\n"item": "Łódź"}]',
}


@pytest.fixture
def write(tmp_path):
    return Project(tmp_path).write


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize("encoding", ["cp1250", "utf-16-le", "utf-16-be"])
def test_text_that_is_not_utf8_needs_its_encoding(write, form, encoding):
    path = write("log", TEXTS[form].encode(encoding))
    with pytest.raises(RecmillError, match="not UTF-8 text.*`encoding: "):
        read(path)
    assert read(path, encoding=encoding) == LODZ


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_comes_before_the_setting(write, encoding):
    assert read(write("log", f"\ufeff{TEXTS['csv']}".encode(encoding)), encoding="cp1252") == LODZ


@pytest.mark.parametrize(("content", "line"), [("user,item,cena zł\n1,a,2\n", 1), ("user,item\n1,a\n2,Łódź,3\n", 3)])
def test_a_header_or_a_broken_line_that_is_not_utf8(write, content, line):
    with pytest.raises(RecmillError, match=f"line {line} is not UTF-8 text"):
        read(write("log", content.encode("cp1250")))


def test_json_files_with_byte_order_marks_may_be_joined_end_to_end(write):
    assert read(write("log", TEXTS["json lines"].encode("utf-8-sig") * 2))["item"] == ["Łódź"] * 2


def test_backslash_escapes(write):
    cells = {
        r'"12\" pan"': '12" pan',
        r'"\"mini\" whisk"': '"mini" whisk',
        r'"pan, 12\""': 'pan, 12"',
        r'"12\", deep"': '12", deep',
        r'"a\\b \"c\""': r'a\b "c"',
        r'"C:\"': "C:\\",
        r"C:\dir": r"C:\dir",
    }
    path = write("log", "item,user\r\n" + "\r\n".join(f"{cell},1" for cell in cells))
    assert read(path)["item"] == list(cells.values())


@given(st.lists(st.tuples(*[st.text('a,"\\', min_size=1, max_size=6)] * 2), min_size=1, max_size=6), st.integers(1, 60))
def test_backslashes_in_standard_csv_stay(write, monkeypatch, rows, block):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    content = io.StringIO()
    csv.writer(content).writerows([("user", "item", "n"), *((*row, 1) for row in rows)])
    assert read(write("log", content.getvalue())) == {
        "user": [row[0] for row in rows],
        "item": [row[1] for row in rows],
    }


@pytest.mark.parametrize(
    ("start", "filler", "message"),
    [
        ('{"user": 1}\n{"user": "', "x", "line 2 is longer than 1 MB"),
        ('{"user": [', "1,", "line 1 is longer than 1 MB"),
        ('[{"user": 1},\n{"user": "', "é", "line 2: a JSON record is longer than 1 MB"),
        ('{\n"rows": [', '{"user": 1},\n', "line 1: a JSON record is longer than 1 MB"),
        ("user,item\n1,a\n2,", "x", "line 3 is longer than 1 MB"),
        ("user,", "x", "line 1 is longer than 256 KB"),
    ],
)
@pytest.mark.parametrize("pack", [bytes, lambda content: gzip.compress(content, 1)], ids=["plain", "gzip"])
def test_an_overlong_record_is_refused_without_being_held(write, monkeypatch, start, filler, message, pack):
    for module in (text, delimited, json_records):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 2**20)
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARACTERS", 2**20)
    monkeypatch.setattr(text, "BLOCK_BYTES", 2**18)
    monkeypatch.setattr(splits, "SPLIT_BYTES", 2**19)
    read(write("warm", TEXTS["csv"]))
    path = write("log", pack(start.encode() + filler.encode() * (2**25 // len(filler.encode()))))
    tracemalloc.start()
    try:
        with pytest.raises(RecmillError, match=message):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_line_longer_than_a_split_is_read_once(write, monkeypatch):
    monkeypatch.setattr(splits, "SPLIT_BYTES", 10)
    items = ["a", "b" * 95, "c"]
    assert read(write("log", "user,item\n" + "".join(f"1,{item}\n" for item in items)))["item"] == items


def test_json_that_is_nested_too_deeply(write):
    with pytest.raises(RecmillError, match="nested too deeply"):
        read(write("log", "[" * 200_000))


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
    write("lake/events2/a.parquet", {"user": [1]}), write("lake/events2/metadata/notes.txt", "no table")
    assert len(list_files(f"{tmp_path}/lake/*/a.parquet", "--input")) == 1


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16), pa.binary(), pa.large_binary()], ids=str)
def test_a_uuid_has_the_key_of_its_usual_text(tmp_path, kind):
    ids = [uuid.uuid5(uuid.NAMESPACE_OID, str(n)) for n in range(3)]
    pq.write_table(pa.table({"user": pa.array([*(each.bytes for each in ids), None], kind)}), tmp_path / "log")
    assert read(tmp_path / "log", ["user"])["user"] == [*map(str, ids), None]


def test_bytes_that_are_text_keep_their_key_beside_others():
    assert transform({"x": ZCH}, {"x": [b"seven", b"\xff\x00"]})[0].to_pylist() == [hash_key("seven"), hash_key("ff00")]


def test_match_reads_a_map_whose_inner_maps_are_text():
    stock = pa.array([[("hat", "north:5,south:2"), ("cap.north", "7")]] * 4, pa.map_(pa.string(), pa.string()))
    rows = {"stock": stock, "item": ["hat", "hat", "cap", "shoe"], "region": ["north", "south", "north", "north"]}
    left = {"type": "match", "input": ["stock", "item", "region"]}
    assert transform({"left": left}, rows)[0].to_pylist() == [5, 2, 7, 0]


@pytest.mark.parametrize("value", ["1.23456E+17", "1,23456E+17", "1E+17", "1.23456e+17", "1.23456E17"])
def test_a_rounded_id_is_refused(value):
    with pytest.raises(RecmillError, match="column x: 1 of 2 values are ids that were rounded"):
        transform({"x": ZCH}, {"x": ["7", value]})


@pytest.mark.parametrize("value", ["[1, 2]", "[]", "[7]", "['a', 'b']", '["a","b"]', "[1 2]", "[a, b]"])
def test_a_printed_list_is_refused(value):
    with pytest.raises(RecmillError, match="column x: 1 of 2 values are lists printed as text.*normalize_ids"):
        transform({"x": ZCH}, {"x": ["7", value]})


def test_ids_that_only_resemble_those_keep_their_keys():
    ids = ["12e45678", "1E17", "10.0", "1.2.0", "[deleted]", "[10,100)", "[0,10]", "a+b", "Rec [2007]"]
    assert transform({"x": ZCH}, {"x": ids})[0].to_pylist() == list(map(hash_key, ids))
