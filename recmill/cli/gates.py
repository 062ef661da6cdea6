"""Commands that decide which days are trained on, and which model version serves."""

from pathlib import Path
from typing import Annotated

import typer

from recmill.api import commands
from recmill.cli.execution import running_command
from recmill.cli.options import End, Json, Overrides, PipelinePath, Start, Verbose, parse_days

EXIT_NOT_PASSED = 3
COMPARED_MODEL_HELP = "A pipeline file (its champion; or FILE@3, FILE@latest), a model's URI, or its folder."


def ready(
    file: PipelinePath,
    date: Annotated[str, typer.Option(metavar="YYYY-MM-DD", show_default=False)],
    marker: Annotated[str | None, typer.Option(metavar="NAME", help="A file that marks a folder as complete.")] = None,
    settle: Annotated[
        float, typer.Option(min=0, metavar="MINUTES", help="How long the files must have been unchanged.")
    ] = 0,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Say whether a day's raw data has arrived. Exits 3 if it has not."""
    with running_command(as_json) as result:
        pipeline = commands.load_pipeline(file, overrides)
        day = parse_days(date).start
        from recmill.api.readiness import readiness

        assert day
        result.update(readiness(pipeline.data, day, marker, settle))
    raise typer.Exit(EXIT_NOT_PASSED if result["state"] == "waiting" else 0)


def quality(
    file: PipelinePath,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="One day.", show_default="the newest")] = None,
    start: Start = None,
    end: End = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Compare a day's rows, nulls, unknown ids and drift with earlier days. Exits 3 if it is broken."""
    with running_command(as_json) as result:
        pipeline = commands.load_pipeline(file, overrides)
        days = parse_days(date, start, end)
        from recmill.api.day_quality import check_quality

        result.update(check_quality(pipeline, days))
    raise typer.Exit(0 if result["passed"] else EXIT_NOT_PASSED)


def accept(
    file: PipelinePath,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="One day.")] = None,
    start: Start = None,
    end: End = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Allow training on a day that a gate found broken, or that a rollback excluded."""
    with running_command(as_json) as result:
        pipeline = commands.load_pipeline(file, overrides)
        days = parse_days(date, start, end)
        from recmill.api import day_quality

        result.update(day_quality.accept(pipeline.data, days))


def promote(
    file: PipelinePath,
    force: Annotated[bool, typer.Option("--force", help="Promote it whatever the gate says.")] = False,
    scheduled: Annotated[bool, typer.Option("--scheduled", help="Do not fail if there is no version yet.")] = False,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make the newest version the champion if it passes the gate."""
    with running_command(as_json, verbose) as result:
        result.update(commands.promote(commands.load_pipeline(file, overrides), force, scheduled))


def rollback(
    file: PipelinePath,
    to: Annotated[int | None, typer.Option(min=1, metavar="VERSION", show_default="the champion before")] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="DAYS", help="Days not to train on again: 2025-03-04,2025-03-07..2025-03-09"),
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Give the champion alias back to an earlier version, and rewind training to its checkpoint."""
    with running_command(as_json, verbose) as result:
        result.update(commands.rollback(commands.load_pipeline(file, overrides), to, exclude or ()))


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=COMPARED_MODEL_HELP, show_default=False)],
    b: Annotated[str, typer.Argument(metavar="B", help="The other model, in the same forms.", show_default=False)],
    pipeline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The pipeline whose store has the rows.", show_default="A's or B's"),
    ] = None,
    slices: Annotated[
        list[str] | None,
        typer.Option(
            "--slice", metavar="NAME", help="Also compare by each value of this feature.", show_default="metrics.slices"
        ),
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="The id to group rows by.", show_default="metrics.group_by")
    ] = None,
    date: Annotated[
        str | None,
        typer.Option(metavar="YYYY-MM-DD", help="One day. By default, all that neither model has trained on."),
    ] = None,
    start: Start = None,
    end: End = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score two models on the rows that neither has trained on, with an interval for the difference."""
    with running_command(as_json, verbose) as result:
        from recmill.api.compare import compare_models
        from recmill.cli.views.metrics import show_comparison

        result.update(compare_models(a, b, parse_days(date, start, end), pipeline, slices or (), group))
        if not as_json:
            show_comparison(result)
