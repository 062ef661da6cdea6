"""Commands that build days, train on them and look after the store."""

from typing import Annotated

import typer

from recmill import commands
from recmill.cli.frame import (
    Date,
    DryRun,
    End,
    File,
    Json,
    Master,
    Nproc,
    Rebuild,
    Refit,
    Restart,
    Set,
    Start,
    Verbose,
    command,
    days_of,
)


def run(
    file: File,
    date: Date = None,
    start: Start = None,
    end: End = None,
    rebuild: Rebuild = False,
    refit: Refit = False,
    restart: Restart = False,
    nproc: Nproc = 1,
    master: Master = "local[*]",
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build features, train and promote."""
    with command(as_json, verbose) as result:
        result |= commands.run(
            commands.load(file, overrides), days_of(date, start, end), rebuild, refit, restart, master, verbose, nproc
        )


def fg(
    file: File,
    date: Date = None,
    start: Start = None,
    end: End = None,
    rebuild: Rebuild = False,
    refit: Refit = False,
    mend: Annotated[
        bool, typer.Option("--mend", help="Beside the days given, build those that have gained rows or are stale.")
    ] = False,
    dry_run: DryRun = False,
    master: Master = "local[*]",
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build features and ZCH maps into daily partitions, with Spark."""
    with command(as_json, verbose) as result:
        pipeline, days = commands.load(file, overrides), days_of(date, start, end)
        result |= commands.fg(pipeline, days, rebuild, refit, master, verbose, dry_run, mend)


def train(
    file: File,
    date: Date = None,
    start: Start = None,
    end: End = None,
    restart: Restart = False,
    rewind: Annotated[bool, typer.Option("--rewind", help="Go back to before the days that were rebuilt.")] = False,
    init_from: Annotated[
        str | None, typer.Option(metavar="NAME[@N]", help="Fine-tune from a checkpoint of this model, or folder.")
    ] = None,
    fresh_optimizer: Annotated[bool, typer.Option("--fresh-optimizer", help="Take only its weights.")] = False,
    scheduled: Annotated[
        bool, typer.Option("--scheduled", help="Put new days through the gates first. Too few days are no error.")
    ] = False,
    nproc: Nproc = 1,
    spark: Annotated[bool, typer.Option("--spark", help="Run the ranks on Spark's executors.")] = False,
    master: Annotated[str | None, typer.Option(help="Spark's master, for --spark.", show_default="Spark's own")] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Continue from the last checkpoint, score the holdout and register a model version."""
    with command(as_json, verbose) as result:
        result |= commands.train(
            commands.load(file, overrides),
            days_of(date, start, end),
            restart,
            rewind=rewind,
            init_from=init_from,
            fresh_optimizer=fresh_optimizer,
            scheduled=scheduled,
            nproc=nproc,
            spark=spark or bool(master),
            master=master,
            verbose=verbose,
        )


def evaluate(
    file: File,
    date: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="One day. By default, all rows new to it.")
    ] = None,
    start: Start = None,
    end: End = None,
    version: Annotated[int | None, typer.Option(min=1, help="A registered version.", show_default="the newest")] = None,
    checkpoint: Annotated[str | None, typer.Option(metavar="N", help="A checkpoint: a number, latest or best.")] = None,
    model: Annotated[str | None, typer.Option(metavar="URI", help="Any MLflow model of recmill's.")] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score a version or a checkpoint on days of the store."""
    with command(as_json, verbose) as result:
        from features.runtime.errors import RecmillError
        from recmill.metrics_view import show_metrics

        if sum(map(bool, (version, checkpoint, model))) > 1:
            raise RecmillError("Give one of --version, --checkpoint and --model.")
        pipeline = commands.load(file, overrides)
        model = f"models:/{pipeline.data.name}/{version}" if version else model
        result |= commands.evaluate(pipeline, days_of(date, start, end), checkpoint, model)
        if not as_json:
            show_metrics(result)


def status(
    file: File,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="One day. By default, all.")] = None,
    start: Start = None,
    end: End = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show the store's days, its ZCH tables, each feature's nulls and drift, and the models."""
    with command(as_json, verbose) as result:
        pipeline, days = commands.load(file, overrides), days_of(date, start, end)
        from recmill.status import store_status
        from recmill.status_view import show_status

        result |= store_status(pipeline, days)
        if not as_json:
            show_status(result, pipeline.data.name, bool(days))


def gc(file: File, dry_run: DryRun = False, overrides: Set = None, as_json: Json = False) -> None:
    """Apply `retention` to the store, and remove files that nothing needs."""
    with command(as_json) as result:
        pipeline = commands.load(file, overrides)
        from recmill.housekeeping import collect_garbage

        result |= collect_garbage(pipeline, dry_run)


def ui(file: File, port: Annotated[int, typer.Option(min=1, max=65535)] = 5000, overrides: Set = None) -> None:
    """Open the pipeline's runs and models in MLflow, on 127.0.0.1."""
    with command():
        commands.ui(commands.load(file, overrides), port)
