"""Commands that inspect and clean the store and the registry: status, gc, forget and ui."""

from typing import Annotated

import typer

from recmill.api import commands
from recmill.cli.execution import running_command
from recmill.cli.options import DryRun, End, Json, Master, Overrides, PipelinePath, Start, Verbose, parse_days


def status(
    file: PipelinePath,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="One day. By default, all.")] = None,
    start: Start = None,
    end: End = None,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show the store's days, its ZCH tables, each feature's nulls and drift, and the models."""
    with running_command(as_json, verbose) as result:
        pipeline = commands.load_pipeline(file, overrides)
        days = parse_days(date, start, end)
        from recmill.api.status import store_status
        from recmill.cli.views.status import show_status

        result.update(store_status(pipeline, days))
        if not as_json:
            show_status(result, pipeline.data.name, every_day=bool(days))


def gc(file: PipelinePath, dry_run: DryRun = False, overrides: Overrides = None, as_json: Json = False) -> None:
    """Apply `retention` to the store, and remove files that nothing needs."""
    with running_command(as_json) as result:
        pipeline = commands.load_pipeline(file, overrides)
        from recmill.api.gc import collect_garbage

        result.update(collect_garbage(pipeline, dry_run))


def forget(
    file: PipelinePath,
    feature: Annotated[
        str, typer.Option(metavar="NAME", help="The feature that has the ids, such as user.", show_default=False)
    ],
    ids: Annotated[str, typer.Option(metavar="FILE", help="One id a line, or a table.", show_default=False)],
    dry_run: DryRun = False,
    master: Master = "local[*]",
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Remove some users' rows, map entries, vectors and state for good, and register a cleaned champion."""
    with running_command(as_json, verbose) as result:
        pipeline = commands.load_pipeline(file, overrides)
        from recmill.api.forget import forget_ids

        result.update(forget_ids(pipeline, feature, ids, dry_run, master, verbose))


def ui(
    file: PipelinePath, port: Annotated[int, typer.Option(min=1, max=65535)] = 5000, overrides: Overrides = None
) -> None:
    """Open the pipeline's runs and models in MLflow, on 127.0.0.1."""
    with running_command():
        commands.ui(commands.load_pipeline(file, overrides), port)
