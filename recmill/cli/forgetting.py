"""The command that deletes what the store and the models have of some ids."""

from typing import Annotated

import typer

from recmill import commands
from recmill.cli.frame import DryRun, File, Json, Master, Set, Verbose, command


def forget(
    file: File,
    feature: Annotated[str, typer.Option(metavar="NAME", help="Whose ids they are, such as user.", show_default=False)],
    ids: Annotated[str, typer.Option(metavar="FILE", help="One id a line, or a table.", show_default=False)],
    dry_run: DryRun = False,
    master: Master = "local[*]",
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Remove some users' rows, map entries, vectors and state for good, and register a cleaned champion."""
    with command(as_json, verbose) as result:
        pipeline = commands.load(file, overrides)
        from recmill import forgetting

        result |= forgetting.forget(pipeline, feature, ids, dry_run, master, verbose)
