"""Text is decoded as its byte-order mark or the setting says, and long lines take bounded memory."""

import gzip
import tracemalloc

import pytest

from features.io import splits, text
from features.io.formats import csv as csv_format
from features.io.formats import json as json_format
from features.runtime.errors import RecmillError
from tests.features.io.reading import read_ids

EXPECTED_IDS = {"user": ["1"], "item": ["Łódź"]}


TEXTS = {
    "csv": "user,item\n1,Łódź\n",
    "json lines": '{"user": 1, "item": "Łódź"}\n',
    "json array": '[{"user": 1,\n"item": "Łódź"}]',
}


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize("encoding", ["cp1250", "utf-16-le", "utf-16-be"])
def test_text_that_is_not_utf8_needs_its_encoding(write, form, encoding):
    path = write("log", TEXTS[form].encode(encoding))
    with pytest.raises(RecmillError, match="not UTF-8 text.*`encoding: "):
        read_ids(path)
    assert read_ids(path, encoding=encoding) == EXPECTED_IDS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_comes_before_the_setting(write, encoding):
    assert read_ids(write("log", f"\ufeff{TEXTS['csv']}".encode(encoding)), encoding="cp1252") == EXPECTED_IDS


@pytest.mark.parametrize(("content", "line"), [("user,item,cena zł\n1,a,2\n", 1), ("user,item\n1,a\n2,Łódź,3\n", 3)])
def test_a_header_or_a_broken_line_that_is_not_utf8_is_named(write, content, line):
    with pytest.raises(RecmillError, match=f"line {line} is not UTF-8 text"):
        read_ids(write("log", content.encode("cp1250")))


def test_json_files_with_byte_order_marks_may_be_joined_end_to_end(write):
    assert read_ids(write("log", TEXTS["json lines"].encode("utf-8-sig") * 2))["item"] == ["Łódź"] * 2


@pytest.mark.slow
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
def test_an_overlong_record_is_refused_without_being_read_into_memory(write, monkeypatch, start, filler, message, pack):
    for module in (text, csv_format, json_format):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 2**20)
    monkeypatch.setattr(json_format, "MAX_RECORD_CHARACTERS", 2**20)
    monkeypatch.setattr(text, "BLOCK_BYTES", 2**18)
    monkeypatch.setattr(splits, "SPLIT_BYTES", 2**19)
    read_ids(write("warm", TEXTS["csv"]))
    path = write("log", pack(start.encode() + filler.encode() * (2**25 // len(filler.encode()))))
    tracemalloc.start()
    try:
        with pytest.raises(RecmillError, match=message):
            read_ids(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_line_longer_than_a_split_is_read_once(write, monkeypatch):
    monkeypatch.setattr(splits, "SPLIT_BYTES", 10)
    items = ["a", "b" * 95, "c"]
    assert read_ids(write("log", "user,item\n" + "".join(f"1,{item}\n" for item in items)))["item"] == items
