"""Runs the body of a command: prints its result as JSON, and turns errors into messages and exit codes."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer

from recmill import environment


@contextmanager
def running_command(as_json: bool = False, verbose: bool = False) -> Iterator[dict[str, Any]]:
    """Yields an empty dict for the command to fill with its result, which is printed at the end if `as_json`.

    A user's mistake ends in a few plain lines and exit code 2. With `as_json`, all other output goes to stderr.
    """
    environment.require_unshadowed("features", "trainer")
    from features.runtime.errors import JobStopped, RecmillError, print_error

    if not verbose:
        environment.silence_libraries()
    result: dict[str, Any] = {}
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            yield result
    except JobStopped as stop:
        if _is_first_rank():
            print(stop, file=sys.stderr)
        raise typer.Exit(128 + signal.SIGTERM) from None
    except (RecmillError, OSError) as error:
        if verbose and isinstance(error, OSError):
            raise
        print_error(error)
        raise typer.Exit(2) from None
    if as_json and _is_first_rank():
        print(json.dumps(result))


def _is_first_rank() -> bool:
    """Of torchrun's ranks, only the first prints the result."""
    return not environment.under_torchrun() or os.environ.get("RANK") == "0"
