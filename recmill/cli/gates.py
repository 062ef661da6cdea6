"""Commands that decide which days are learnt, and which version serves."""

from typing import Annotated

import typer

from recmill import commands
from recmill.cli.frame import End, File, Json, Set, Start, Verbose, command, days_of

BROKEN = 3


def ready(
    file: File,
    date: Annotated[str, typer.Option(metavar="YYYY-MM-DD", show_default=False)],
    marker: Annotated[str | None, typer.Option(metavar="NAME", help="A file that marks a folder as whole.")] = None,
    settle: Annotated[float, typer.Option(min=0, metavar="MINUTES", help="How long it must have been still.")] = 0,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Say whether a day's raw data has arrived. Exits 3 if it has not."""
    with command(as_json) as result:
        pipeline, day = commands.load(file, overrides), days_of(date, None, None).start
        from recmill.day_checks import readiness

        assert day
        result |= readiness(pipeline.data, day, marker, settle)
    raise typer.Exit(BROKEN * (result["state"] == "waiting"))


def quality(
    file: File,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="One day.", show_default="the newest")] = None,
    start: Start = None,
    end: End = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Hold a day's rows, nulls, unknown ids and drift against the days before. Exits 3 if it is broken."""
    with command(as_json) as result:
        pipeline, days = commands.load(file, overrides), days_of(date, start, end)
        from recmill.day_checks import check_quality

        result |= check_quality(pipeline, days)
    raise typer.Exit(0 if result["passed"] else BROKEN)


def accept(
    file: File,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="One day.")] = None,
    start: Start = None,
    end: End = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Let training have a day that a gate found broken, or that a rollback excluded."""
    with command(as_json) as result:
        pipeline, days = commands.load(file, overrides), days_of(date, start, end)
        from recmill import day_checks

        result |= day_checks.accept(pipeline.data, days)


def promote(
    file: File,
    force: Annotated[bool, typer.Option("--force", help="Promote it whatever the gate says.")] = False,
    scheduled: Annotated[bool, typer.Option("--scheduled", help="Having no version yet is no error.")] = False,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make the newest version the champion if it passes the gate."""
    with command(as_json, verbose) as result:
        result |= commands.promote(commands.load(file, overrides), force, scheduled)


def rollback(
    file: File,
    to: Annotated[int | None, typer.Option(min=1, metavar="VERSION", show_default="the champion before")] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="DAYS", help="Not to be learnt again: 2025-03-04,2025-03-07..2025-03-09")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Give the champion alias back to an earlier version, and rewind training to its checkpoint."""
    with command(as_json, verbose) as result:
        result |= commands.rollback(commands.load(file, overrides), to, exclude or ())
