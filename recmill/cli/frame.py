"""What the commands share: their common options, and how a command ends."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recmill import environment

if TYPE_CHECKING:
    from features.columns.days import Days

File = Annotated[Path, typer.Argument(metavar="PIPELINE", help="The pipeline file.", show_default=False)]
Date = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="One day. With no days given: all not yet done.")]
Start = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The first day.")]
End = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The last day, inclusive.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the file.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result to stdout as one JSON object.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the logs of Spark, torch and MLflow.")]
Rebuild = Annotated[bool, typer.Option("--rebuild", help="Build days again even if they are done.")]
Refit = Annotated[bool, typer.Option("--refit", help="Fit vocabularies, quantiles and constants again, and rebuild.")]
Restart = Annotated[bool, typer.Option("--restart", help="Train a new model, not from the last checkpoint.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done and why, and change nothing.")]
Nproc = Annotated[int, typer.Option(min=1, help="How many ranks train: one for each GPU, or a few cores each.")]
Master = Annotated[str, typer.Option(help="Spark's master. For a cluster's other settings, use spark-submit.")]


@contextmanager
def command(as_json: bool = False, verbose: bool = False) -> Iterator[dict[str, Any]]:
    """Gives a dict for the result. A user's mistake ends in a few plain lines and exit code 2."""
    environment.require_own("features", "trainer")
    from features.runtime.errors import JobStopped, RecmillError, print_error

    if not verbose:
        environment.silence_libraries()
    result: dict[str, Any] = {}
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            yield result
    except JobStopped as stop:
        if _speaks():
            print(stop, file=sys.stderr)
        raise typer.Exit(128 + signal.SIGTERM) from None
    except (RecmillError, OSError) as error:
        if verbose and isinstance(error, OSError):
            raise
        print_error(error)
        raise typer.Exit(2) from None
    if as_json and _speaks():
        print(json.dumps(result))


def _speaks() -> bool:
    """Of torchrun's ranks, only the first gives the result."""
    return not environment.under_torchrun() or os.environ.get("RANK") == "0"


def days_of(date: str | None, start: str | None, end: str | None) -> "Days":
    from features.columns.days import Days

    return Days.parse(date, start, end)
