"""The command that compares two models."""

from pathlib import Path
from typing import Annotated

import typer

from recmill.cli.frame import End, Json, Start, Verbose, command, days_of

MODEL = "A pipeline file (its champion; or FILE@3, FILE@latest), a model's URI, or its folder."


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=MODEL, show_default=False)],
    b: Annotated[str, typer.Argument(metavar="B", help="Likewise.", show_default=False)],
    pipeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Whose store has the rows.", show_default="A's or B's")
    ] = None,
    slices: Annotated[
        list[str] | None, typer.Option("--slice", metavar="NAME", help="Also by this.", show_default="metrics.slices")
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="The id whose rows go together.", show_default="metrics.group_by")
    ] = None,
    date: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="One day. By default, all new to both.")
    ] = None,
    start: Start = None,
    end: End = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score two models on the rows that neither has trained on, with an interval for the difference."""
    with command(as_json, verbose) as result:
        from recmill import comparing

        result |= comparing.compare(a, b, days_of(date, start, end), pipeline, slices or (), group)
        if not as_json:
            comparing.show_comparison(result)
