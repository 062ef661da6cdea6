import csv
import gzip
import io
import json
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import orc

from features.columns.column import Column
from features.config.source import FileLayout
from features.io import splits, text
from features.io.file_listing import list_files
from features.io.formats.json import decode_records
from features.io.reader import FileReader
from features.io.splits import split_files
from features.runtime.errors import RecmillError

CLEAN = "user,item,note\n007,café,x\n8,,y\n"
EXPECTED = {"user": ["007", "8"], "item": ["café", None]}


def read(path, wanted=("user", "item"), strict=True, **layout):
    """As ids, split by split."""
    found = {name: [] for name in wanted}
    for split in split_files(list_files(str(path), "path")):
        for chunk in FileReader(split.file, FileLayout(**layout), wanted, strict).read(
            split, dict.fromkeys(wanted, "a test")
        ):
            with chunk.blame():
                for name in wanted:
                    found[name] += Column.of(chunk.table, name).ids().to_arrow().to_pylist()
    return found


@pytest.fixture
def file(tmp_path):
    def write(content, name="events"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


FORMS = {
    **{f"delimiter {d!r}": CLEAN.replace(",", d) for d in (",", ";", "\t", "|", "::", ", ")},
    **{f"lines {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",\n")},
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")},
    "gzip": gzip.compress(CLEAN.encode()),
    "no last line end": CLEAN.strip(),
    "title": f"Export of user events\n\nsep=,\n{CLEAN}",
    "blank rows": CLEAN.replace("\n8", "\n\n,,\n  \n8") + ',,\r\n"","",""\n',
    "header": CLEAN.replace("user,item", " USER ,Item"),
    "quotes": '"user","item","note"\n"007","café","a\n\n,,\n""b"", c"\n"8","",5" disk\n',
    "padded quotes": 'user, item, note\n007, "café", "a, b"\n8, , y\n',
    "null word": CLEAN.replace(",,", ",\\N,"),
    "bad bytes in an unused column": CLEAN.encode().replace(b"x", b"\xe9"),
    "json lines": '{"user": "007", "item": "café"}\r\n\n{"user": 8}',
    "json by CR": '{"user": "007", "item": "café"}\r{"user": 8}',
    "json array": json.dumps([{"user": "007", "item": "café"}, {"user": 8, "item": None}], indent=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(file, form):
    assert read(file(FORMS[form])) == EXPECTED


def test_settings(file):
    for encoding in ("gbk", "cp1252", "utf-16-le", "utf-16-be"):
        assert read(file(CLEAN.encode(encoding)), encoding=encoding) == EXPECTED
    assert read(file(CLEAN.replace(",,", ",?,")), null_values=["?"]) == EXPECTED
    assert read(file('user,item\n"a,b"\n'), quote="") == {"user": ['"a'], "item": ['b"']}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("content", ['007::café::"x\n8::::y\n', CLEAN.replace(",", "::")])
def test_named_columns_with_or_without_a_header(file, content, strict):
    assert read(file(content), strict=strict, delimiter="::", columns=["user", "item", "note"]) == EXPECTED


def test_a_file_to_score_need_not_share_the_layout(file):
    layout = {"format": "csv", "delimiter": "::", "columns": ["item", "user", "a", "b", "c", "d"]}
    assert read(file(CLEAN), strict=False, **layout) == EXPECTED


@given(
    st.lists(st.tuples(st.text('a,"\n\r é', max_size=5), st.text("ab", min_size=1)), min_size=1, max_size=12),
    st.integers(1, 40),
    st.sampled_from(["\n", "\r\n"]),
)
def test_what_the_csv_module_writes_is_read_back_at_any_block_size(tmp_path, monkeypatch, rows, block, line_end):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    content = io.StringIO()
    csv.writer(content, lineterminator=line_end, quoting=csv.QUOTE_ALL).writerows([("user", "item"), *rows])
    (tmp_path / "a").write_bytes(content.getvalue().encode())
    assert read(tmp_path / "a", multiline=True) == {
        "user": [row[0] or None for row in rows],
        "item": [row[1] for row in rows],
    }


@pytest.mark.parametrize("split_bytes", [7, 64, 1000])
@pytest.mark.parametrize("form", ["csv", "titled", "json", "parquet", "orc", "gzip"])
def test_splits_give_every_row_once(file, monkeypatch, form, split_bytes):
    monkeypatch.setattr(splits, "SPLIT_BYTES", split_bytes)
    users = [str(n * n) for n in range(40)]
    lines = "".join(f"{user}\r\n" for user in ["user", *users])
    binary = io.BytesIO()
    orc.write_table(pa.table({"user": users}), binary) if form == "orc" else pq.write_table(
        pa.table({"user": users}), binary, 9
    )
    content = {
        "csv": lines,
        "titled": "A long title over the header\n\n" + lines,
        "json": "".join(json.dumps({"user": user}) + "\n" for user in users),
        "gzip": gzip.compress(lines.encode()),
    }
    assert read(file(content.get(form, binary.getvalue())), ["user"]) == {"user": users}


def test_a_line_break_in_quotes_across_splits_is_refused_or_read_whole(file, monkeypatch):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 14)
    monkeypatch.setattr(splits, "SPLIT_BYTES", 18)
    path = file('user,item\n1,a\n2,"b\n3,c"\n')
    with pytest.raises(RecmillError, match="line 3: a quote is opened.*multiline"):
        read(path)
    assert read(path, multiline=True) == {"user": ["1", "2"], "item": ["a", "b\n3,c"]}


def test_json_ids_stay_exact(file):
    ids = [2**64 - 1, 2**53 + 1, None]
    assert read(file("\n".join(json.dumps({"user": n}) for n in ids)), ["user"])["user"] == [*map(str, ids[:2]), None]
    assert read(file('{"user": 9007199254740993}\n{"user": 2.0}'), ["user"])["user"] == ["9007199254740993", "2"]
    nested = '{"user": {"id": "2025-03-01T10:00:00"}, "item": [1, 2]}\n{"item": []}'
    assert read(file(nested), ["user.id", "item"]) == {
        "user.id": ["2025-03-01T10:00:00", None],
        "item": [["1", "2"], []],
    }


@pytest.mark.parametrize(
    ("content", "layout", "message"),
    [
        (CLEAN + "\n9,a\n", {}, "line 5: 2 values where there are 3 columns"),
        (CLEAN.replace("é", "咖啡").encode("gbk"), {}, "line 2: column item is not UTF-8.*encoding"),
        (CLEAN + '9,a,"open\n10,b,c\n', {}, "line 4: a quote is opened"),
        (CLEAN + ',,\n9,"a,1\n10,b,0\n11,tv 55",0\n', {}, "line 5: a quoted value takes in lines"),
        (CLEAN.replace("note", "user"), {}, '2 columns named "user"'),
        (CLEAN.replace("item", "itme"), {}, 'no column "item".*Did you mean "itme"'),
        (CLEAN, {"format": "parquet"}, "not a parquet file: it looks like csv"),
        (b"PAR1 and no more", {}, "cannot be read as parquet"),
        (gzip.compress(CLEAN.encode() * 99, mtime=0)[:40], {}, "cannot be read.*Truncated"),
        (b"PK\x03\x04", {}, "zip archive or a workbook"),
        ('{"user": 1}\n{"user": }\n', {}, "line 2: not valid JSON"),
        ('{"user": 1}\n\n{"user": 1.5}\n', {}, r"column user: .*line 3"),
        ("[1, 2]", {}, "must be an object"),
        ("", {}, "is empty"),
    ],
)
def test_a_bad_file_is_named_with_its_line(file, content, layout, message):
    with pytest.raises(RecmillError, match=f"events.*{message}"):
        read(file(content), **layout)


def test_a_line_in_a_later_split_is_counted_from_the_top(file, monkeypatch):
    monkeypatch.setattr(splits, "SPLIT_BYTES", 20)
    with pytest.raises(RecmillError, match="line 32: 1 values"):
        read(file("user,item\n" + "1,2\n" * 30 + "3\n"))


def test_listing(file, tmp_path):
    for name in (
        "dt=2025-03-01/a.csv",
        "dt=2025-03-01/_SUCCESS",
        "dt=2025-03-01/.a.crc",
        "dt=20250302/h=1/b.csv",
        "x.txt",
    ):
        file("data", f"logs[1]/{name}")

    def found(pattern):
        return [(each.name, each.day) for each in list_files(f"{tmp_path}/logs[1]/{pattern}", "path")]

    first, second = "dt=2025-03-01/a.csv", "dt=20250302/h=1/b.csv"
    assert found("dt={dt}") == [(first, date(2025, 3, 1)), (second, date(2025, 3, 2))]
    assert found("**/*.csv") == [(first, None), (second, None)]
    assert found("x.txt") == [("x.txt", None)]
    assert len(found("")) == 3
    with pytest.raises(RecmillError, match='y.txt does not exist. Did you mean "x.txt"'):
        found("y.txt")
    with pytest.raises(RecmillError, match="no file with data matches"):
        found("day={dt}")


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_json_that_is_not_by_line_is_read_in_pieces(size):
    def pieces(text):
        return iter([text[at : at + size] for at in range(0, len(text), size)])

    records = [{"id": 2**70 + n, "text": f'é\\"]{n}' * 9, "more": [1.5e-7, None, True, {"a": []}]} for n in range(9)]
    text = json.dumps(records[:4], indent=1) + "[]\n" + json.dumps(records[4], indent=2) + json.dumps(records[5:])
    assert list(decode_records(pieces(text))) == records
    for broken in (json.dumps(records, indent=1)[:-1], json.dumps(records, indent=1).replace("},\n {", "}\n {")):
        with pytest.raises(json.JSONDecodeError) as theirs:
            json.loads(broken)
        with pytest.raises(json.JSONDecodeError) as ours:
            list(decode_records(pieces(broken)))
        assert ours.value.lineno == theirs.value.lineno
