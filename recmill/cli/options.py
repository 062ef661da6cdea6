"""The arguments and options that several commands take, as typer annotations."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from features.columns.days import Days

PipelinePath = Annotated[Path, typer.Argument(metavar="PIPELINE", help="The pipeline file.", show_default=False)]
Date = Annotated[
    str | None, typer.Option(metavar="YYYY-MM-DD", help="Only this day. By default, all days that are not done yet.")
]
Start = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The first day of a range.")]
End = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The last day of a range, inclusive.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a key of the pipeline file, as in train.seed=1. Repeatable."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result to stdout as one JSON object.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the logs of Spark, torch and MLflow.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, without changing anything.")]
Nproc = Annotated[
    int, typer.Option(min=1, metavar="N", help="The number of training processes (ranks). With GPUs, use one for each.")
]
Master = Annotated[
    str, typer.Option(metavar="URL", help="The Spark master. For other Spark settings, use spark-submit.")
]
ModelUri = Annotated[
    str | None, typer.Option(metavar="URI", help="Use this model instead of the champion: an MLflow URI or a folder.")
]


def parse_days(date: str | None, start: str | None = None, end: str | None = None) -> "Days":
    """The range that --date, --start and --end select. It is open where they are not given."""
    from features.columns.days import Days

    return Days.parse(date, start, end)
