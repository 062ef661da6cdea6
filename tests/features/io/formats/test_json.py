"""JSON lines and JSON documents."""

import json

import pytest

from features.io.formats.json import decode_records
from features.runtime.errors import RecmillError
from tests.features.io.reading import read_ids


def test_json_ids_stay_exact(write):
    large = "\n".join(json.dumps({"user": user}) for user in [2**64 - 1, 2**53 + 1, None])
    assert read_ids(write("events", large), ["user"]) == {"user": [str(2**64 - 1), str(2**53 + 1), None]}
    beside_a_float = '{"user": 9007199254740993}\n{"user": 2.0}'
    assert read_ids(write("events", beside_a_float), ["user"]) == {"user": ["9007199254740993", "2"]}
    nested = '{"user": {"id": "2025-03-01T10:00:00"}, "item": [1, 2]}\n{"item": []}'
    assert read_ids(write("events", nested), ["user.id", "item"]) == {
        "user.id": ["2025-03-01T10:00:00", None],
        "item": [["1", "2"], []],
    }


def test_json_that_is_nested_too_deeply_is_refused(write):
    with pytest.raises(RecmillError, match="nested too deeply"):
        read_ids(write("log", "[" * 200_000))


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_json_that_is_not_by_line_is_read_in_pieces(size):
    def pieces(text):
        return iter([text[start : start + size] for start in range(0, len(text), size)])

    records = [{"id": 2**70 + n, "text": f'é\\"]{n}' * 9, "more": [1.5e-7, None, True, {"a": []}]} for n in range(9)]
    text = json.dumps(records[:4], indent=1) + "[]\n" + json.dumps(records[4], indent=2) + json.dumps(records[5:])
    assert list(decode_records(pieces(text))) == records
    for broken in (json.dumps(records, indent=1)[:-1], json.dumps(records, indent=1).replace("},\n {", "}\n {")):
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken)
        with pytest.raises(json.JSONDecodeError) as actual:
            list(decode_records(pieces(broken)))
        assert actual.value.lineno == expected.value.lineno
