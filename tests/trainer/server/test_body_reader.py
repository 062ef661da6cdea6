"""Request bodies that are too large or too slow are refused, and do not block other clients."""

import socket
from contextlib import ExitStack

import pytest

from tests.support.servers import eventually, http_request
from tests.trainer.server.harness import serve_champion

REQUEST_HEADERS = b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9000\r\nExpect: 100-continue\r\n\r\n"


def open_stalled_request(stack, port, beginning=b"{"):
    """Sends the headers and the beginning of a body, and no more. Returns the open connection."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
    connection.sendall(REQUEST_HEADERS)
    assert connection.recv(99).startswith(b"HTTP/1.1 100")
    connection.sendall(beginning)
    return connection


def test_a_body_that_is_too_large_gets_413_and_one_that_never_ends_408(market):
    with serve_champion(market, max_body=1000, timeout_seconds=0.2) as (port, service):
        assert http_request(port, "/predict", {"rows": [{"user": "x" * 1000}]})[0] == 413
        assert http_request(port, "/predict", iter([b" " * 600, b" " * 600]))[0] == 413
        with socket.create_connection(("127.0.0.1", port)) as stalled:
            stalled.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
            assert stalled.recv(99).startswith(b"HTTP/1.1 408")
        assert service.under_way == 0


def test_stalled_bodies_do_not_block_other_requests(market, fourth_day_rows):
    with serve_champion(market, timeout_seconds=600) as (port, _), ExitStack() as stack:
        for _ in range(100):
            open_stalled_request(stack, port)
        assert http_request(port, "/predict", {"rows": fourth_day_rows[:1]})[0] == 200


@pytest.mark.parametrize(("max_unfinished", "sent_bytes"), [(2, 1), (99, 8000)], ids=["too many", "too large"])
def test_the_oldest_stalled_body_is_dropped_when_a_limit_is_reached(
    market, fourth_day_rows, monkeypatch, max_unfinished, sent_bytes
):
    monkeypatch.setattr("trainer.server.body_reader.MAX_UNFINISHED_BODIES", max_unfinished)
    with serve_champion(market, timeout_seconds=600, max_requests=2, max_body=9000) as (port, service):
        with ExitStack() as stack:
            oldest, *_ = (open_stalled_request(stack, port, b" " * sent_bytes) for _ in range(3))
            assert oldest.recv(99).startswith(b"HTTP/1.1 408")
            assert list(service.body_reader.unfinished.values()) in ([sent_bytes, sent_bytes], [sent_bytes, 0])
            assert http_request(port, "/predict", {"rows": fourth_day_rows[:1]})[0] == 200
        eventually(lambda: not service.body_reader.unfinished)
