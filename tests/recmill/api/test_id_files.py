"""The file of ids that `recmill forget` reads."""

import pytest

from features.runtime.errors import RecmillError
from recmill.api.id_files import read_ids
from tests.support.project import Project


@pytest.mark.parametrize(
    "content",
    [
        b"007\n8\n\n007",
        b"user\r\n007\r\n8\r\n",
        b"why;User\nasked;007\nleft;8\n",
        "007\n 8 \n".encode("utf-16"),
        b'{"user": "007"}\n{"user": 8}\n',
        {"user": ["007", "8", None]},
    ],
)
def test_ids_come_in_any_usual_form(tmp_path, content):
    assert read_ids(str(Project(tmp_path).write("ids", content)), ["user"]).to_pylist() == ["007", "8"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"id,why\n7,asked\n", "line 1"), (b"user\n", "has no ids"), ({"id": [7]}, "no column user")],
)
def test_a_file_without_a_clear_column_of_ids_is_refused(tmp_path, content, problem):
    with pytest.raises(RecmillError, match=problem):
        read_ids(str(Project(tmp_path).write("ids", content)), ["user"])
