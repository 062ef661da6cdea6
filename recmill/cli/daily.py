"""Commands that build features, train and evaluate: run, fg, train, eval and stream."""

import signal
from typing import Annotated

import typer

from recmill.api import commands
from recmill.cli.execution import running_command
from recmill.cli.options import (
    Date,
    DryRun,
    End,
    Json,
    Master,
    Nproc,
    Overrides,
    PipelinePath,
    Start,
    Verbose,
    parse_days,
)

Rebuild = Annotated[bool, typer.Option("--rebuild", help="Build days again even if they are done.")]
Refit = Annotated[bool, typer.Option("--refit", help="Fit vocabularies, quantiles and constants again, and rebuild.")]
Restart = Annotated[bool, typer.Option("--restart", help="Train a new model, not from the last checkpoint.")]
STREAM_START_HELP = "model (where its data ends), earliest, latest, a time, or offsets such as 0:1200,1:980."


def run(
    file: PipelinePath,
    date: Date = None,
    start: Start = None,
    end: End = None,
    rebuild: Rebuild = False,
    refit: Refit = False,
    restart: Restart = False,
    nproc: Nproc = 1,
    master: Master = "local[*]",
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build features, train and promote."""
    with running_command(as_json, verbose) as result:
        result.update(
            commands.run(
                commands.load_pipeline(file, overrides),
                parse_days(date, start, end),
                rebuild,
                refit,
                restart,
                master,
                verbose,
                nproc,
            )
        )


def fg(
    file: PipelinePath,
    date: Date = None,
    start: Start = None,
    end: End = None,
    rebuild: Rebuild = False,
    refit: Refit = False,
    mend: Annotated[
        bool, typer.Option("--mend", help="Also rebuild stored days that have gained rows or are stale.")
    ] = False,
    dry_run: DryRun = False,
    master: Master = "local[*]",
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build features and ZCH maps into daily partitions, with Spark."""
    with running_command(as_json, verbose) as result:
        pipeline = commands.load_pipeline(file, overrides)
        days = parse_days(date, start, end)
        result.update(commands.fg(pipeline, days, rebuild, refit, master, verbose, dry_run, mend))


def train(
    file: PipelinePath,
    date: Date = None,
    start: Start = None,
    end: End = None,
    restart: Restart = False,
    rewind: Annotated[bool, typer.Option("--rewind", help="Go back to before the days that were rebuilt.")] = False,
    init_from: Annotated[
        str | None, typer.Option(metavar="NAME[@N]", help="Fine-tune from a checkpoint of this model, or folder.")
    ] = None,
    fresh_optimizer: Annotated[
        bool, typer.Option("--fresh-optimizer", help="With --init-from, load only the weights.")
    ] = False,
    scheduled: Annotated[
        bool, typer.Option("--scheduled", help="Run the quality gates on new days first. Do not fail on too few days.")
    ] = False,
    nproc: Nproc = 1,
    spark: Annotated[bool, typer.Option("--spark", help="Run the ranks on Spark's executors.")] = False,
    master: Annotated[str | None, typer.Option(help="Spark's master, for --spark.", show_default="Spark's own")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Continue from the last checkpoint, score the holdout and register a model version."""
    with running_command(as_json, verbose) as result:
        result.update(
            commands.train(
                commands.load_pipeline(file, overrides),
                parse_days(date, start, end),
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
        )


def evaluate(
    file: PipelinePath,
    date: Annotated[
        str | None,
        typer.Option(metavar="YYYY-MM-DD", help="One day. By default, all rows that the model has not trained on."),
    ] = None,
    start: Start = None,
    end: End = None,
    version: Annotated[int | None, typer.Option(min=1, help="A registered version.", show_default="the newest")] = None,
    checkpoint: Annotated[str | None, typer.Option(metavar="N", help="A checkpoint: a number, latest or best.")] = None,
    model: Annotated[str | None, typer.Option(metavar="URI", help="Any MLflow model of recmill's.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score a version or a checkpoint on days of the store."""
    with running_command(as_json, verbose) as result:
        from features.runtime.errors import RecmillError
        from recmill.cli.views.metrics import show_metrics

        if sum(map(bool, (version, checkpoint, model))) > 1:
            raise RecmillError("Give one of --version, --checkpoint and --model.")
        pipeline = commands.load_pipeline(file, overrides)
        model = f"models:/{pipeline.data.name}/{version}" if version else model
        result.update(commands.evaluate(pipeline, parse_days(date, start, end), checkpoint, model))
        if not as_json:
            show_metrics(result)


def stream(
    file: PipelinePath,
    start: Annotated[
        str | None, typer.Option("--from", metavar="PLACE", help=STREAM_START_HELP, show_default="stream.start")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Drop the stream's checkpoint and deltas.")] = False,
    until_caught_up: Annotated[bool, typer.Option("--until-caught-up", help="Stop once Kafka has no more.")] = False,
    nproc: Nproc = 1,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Go on training the champion from Kafka, and publish deltas for its servers."""
    with running_command(as_json, verbose) as result:
        # Ctrl-C saves the work, as SIGTERM does.
        previous_handler = signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
        try:
            result.update(
                commands.stream(commands.load_pipeline(file, overrides), start, restart, until_caught_up, nproc)
            )
        finally:
            signal.signal(signal.SIGINT, previous_handler)
