"""Who may reach the server, and that no client keeps the others out."""

import socket
from contextlib import ExitStack

import pytest
from typer.testing import CliRunner

from recmill import cli
from tests.support.project import Project
from tests.support.servers import eventually, http_request
from tests.trainer.serving.test_server import serving

HEAD = b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9000\r\nExpect: 100-continue\r\n\r\n"


@pytest.mark.parametrize(
    ("options", "token", "refused"),
    [
        ("--host 0.0.0.0", None, True),
        ("--host ::", None, True),
        ("--host 0", "", True),
        ("--host 0.0.0.0", "sesame", False),
        ("--host 0.0.0.0 --allow-unauthenticated", None, False),
        ("--host localhost", None, False),
        ("", None, False),
    ],
)
def test_beyond_loopback_it_takes_a_token_or_the_users_word(tmp_path, options, token, refused):
    """The project has no model, so a command that passes the check ends before it binds any address."""
    arguments = ["serve", str(Project(tmp_path).path), "--verbose", *options.split()]
    done = CliRunner().invoke(cli.app, arguments, env={"RECMILL_TOKEN": token})
    assert done.exit_code == 2
    assert ("Set RECMILL_TOKEN" if refused else "has no champion yet") in done.output


def stall(stack, port, beginning=b"{"):
    """A connection whose body the server has begun to read."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
    connection.sendall(HEAD)
    assert connection.recv(99).startswith(b"HTTP/1.1 100")
    connection.sendall(beginning)
    return connection


def test_stalled_bodies_keep_no_request_out(market, new_rows):
    with serving(market, timeout_seconds=600) as (port, _), ExitStack() as stack:
        for _ in range(100):
            stall(stack, port)
        assert http_request(port, "/predict", {"rows": new_rows[:1]})[0] == 200


@pytest.mark.parametrize(("most_arriving", "sent"), [(2, 1), (99, 8000)], ids=["too many", "too large"])
def test_the_oldest_stalled_body_makes_room(market, new_rows, monkeypatch, most_arriving, sent):
    monkeypatch.setattr("trainer.server.body_reader.MAX_UNFINISHED_BODIES", most_arriving)
    with serving(market, timeout_seconds=600, max_requests=2, max_body=9000) as (port, service):
        with ExitStack() as stack:
            oldest, *_ = (stall(stack, port, b" " * sent) for _ in range(3))
            assert oldest.recv(99).startswith(b"HTTP/1.1 408")
            assert list(service.bodies.arriving.values()) in ([sent, sent], [sent, 0])
            assert http_request(port, "/predict", {"rows": new_rows[:1]})[0] == 200
        eventually(lambda: not service.bodies.arriving)
