"""The arguments and options that several commands take, as typer annotations."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from features.columns.days import Days

PipelinePath = Annotated[Path, typer.Argument(metavar="PIPELINE", help="The pipeline file.", show_default=False)]
Date = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="One day. By default, all days not yet done.")]
Start = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The first day.")]
End = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The last day, inclusive.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the file.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result to stdout as one JSON object.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the logs of Spark, torch and MLflow.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done and why, and change nothing.")]
Nproc = Annotated[int, typer.Option(min=1, help="How many ranks train: one for each GPU, or a few cores each.")]
Master = Annotated[str, typer.Option(help="Spark's master. For a cluster's other settings, use spark-submit.")]
ModelUri = Annotated[
    str | None, typer.Option(metavar="URI", help="An MLflow model or a folder, in place of the champion.")
]


def parse_days(date: str | None, start: str | None = None, end: str | None = None) -> "Days":
    """The range that --date, --start and --end select. It is open where they are not given."""
    from features.columns.days import Days

    return Days.parse(date, start, end)
