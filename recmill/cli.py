"""The command line. Imports are late throughout, so that --help and a slip in the file answer at once."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recmill import commands, environment

if TYPE_CHECKING:
    from features.times import Days

app = typer.Typer(
    help="From raw event logs to a registered recommendation model, from one pipeline file. Try: recmill demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
data_app = typer.Typer(help="Public data sets, each with an example pipeline.", no_args_is_help=True)
app.add_typer(data_app, name="data")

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
def _command(as_json: bool = False, verbose: bool = False) -> Iterator[dict[str, Any]]:
    """Gives a dict for the result. A user's mistake ends in a few plain lines and exit code 2."""
    environment.require_own("features", "trainer")
    from features.errors import RecmillError, Stopped

    if not verbose:
        environment.silence_libraries()
    result: dict[str, Any] = {}
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            yield result
    except Stopped as stop:
        if _speaks():
            print(stop, file=sys.stderr)
        raise typer.Exit(128 + signal.SIGTERM) from None
    except (RecmillError, OSError) as error:
        if verbose and isinstance(error, OSError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    if as_json and _speaks():
        print(json.dumps(result))


def _speaks() -> bool:
    """Of torchrun's ranks, only the first gives the result."""
    return not environment.under_torchrun() or os.environ.get("RANK") == "0"


def _days(date: str | None, start: str | None, end: str | None) -> "Days":
    from features.times import Days

    return Days.parse(date, start, end)


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where to put the shop's files.")] = Path("recmill-demo"),
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run the whole path on two weeks of a simulated shop."""
    with _command(as_json, verbose) as result:
        from recmill.demo import run_demo

        result |= run_demo(folder, verbose)


@app.command()
def init(
    data: Annotated[str, typer.Argument(metavar="FILE", help="Events: a file, folder or glob. It may hold {dt}.")],
    output: Annotated[Path, typer.Option(help="The pipeline file to write.")] = Path("pipeline.yaml"),
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of event times.")] = None,
    as_json: Json = False,
) -> None:
    """Profile a data file and draft a pipeline for it."""
    with _command(as_json) as result:
        from recmill.init import draft_pipeline

        result |= draft_pipeline(data, output, label, time)


@app.command()
def check(
    file: File,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Also try imports and storage on Spark's executors.")
    ] = False,
    master: Master = "local[*]",
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Try a pipeline on a sample of its data, and leave nothing written."""
    with _command(as_json, verbose) as result:
        pipeline = commands.load(file, overrides)
        from recmill.check import check_pipeline

        # The cluster comes first: a JVM that the sample had started would keep its own settings.
        result |= {"cluster": commands.check_cluster(pipeline, master, verbose)} if cluster else {}
        result |= check_pipeline(pipeline, verbose)


@app.command()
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
    with _command(as_json, verbose) as result:
        result |= commands.run(
            commands.load(file, overrides), _days(date, start, end), rebuild, refit, restart, master, verbose, nproc
        )


@app.command()
def fg(
    file: File,
    date: Date = None,
    start: Start = None,
    end: End = None,
    rebuild: Rebuild = False,
    refit: Refit = False,
    dry_run: DryRun = False,
    master: Master = "local[*]",
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build features and ZCH maps into daily partitions, with Spark."""
    with _command(as_json, verbose) as result:
        pipeline, days = commands.load(file, overrides), _days(date, start, end)
        result |= commands.fg(pipeline, days, rebuild, refit, master, verbose, dry_run)


@app.command()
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
    nproc: Nproc = 1,
    spark: Annotated[bool, typer.Option("--spark", help="Run the ranks on Spark's executors.")] = False,
    master: Annotated[str | None, typer.Option(help="Spark's master, for --spark.", show_default="Spark's own")] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Continue from the last checkpoint, score the holdout and register a model version."""
    with _command(as_json, verbose) as result:
        result |= commands.train(
            commands.load(file, overrides),
            _days(date, start, end),
            restart,
            rewind=rewind,
            init_from=init_from,
            fresh_optimizer=fresh_optimizer,
            nproc=nproc,
            spark=spark or bool(master),
            master=master,
            verbose=verbose,
        )


@app.command("eval")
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
    with _command(as_json, verbose) as result:
        from features.errors import RecmillError
        from recmill.metrics_view import show_metrics

        if sum(map(bool, (version, checkpoint, model))) > 1:
            raise RecmillError("Give one of --version, --checkpoint and --model.")
        pipeline = commands.load(file, overrides)
        model = f"models:/{pipeline.data.name}/{version}" if version else model
        result |= commands.evaluate(pipeline, _days(date, start, end), checkpoint, model)
        if not as_json:
            show_metrics(result)


@app.command()
def promote(
    file: File,
    force: Annotated[bool, typer.Option("--force", help="Promote it whatever the gate says.")] = False,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make the newest version the champion if it passes the gate."""
    with _command(as_json, verbose) as result:
        result |= commands.promote(commands.load(file, overrides), force)


@app.command()
def predict(
    file: File,
    source: Annotated[str, typer.Option("--input", metavar="FILE", help="Raw rows: CSV, JSON, parquet or ORC.")],
    target: Annotated[str, typer.Option("--output", metavar="PATH", help="The parquet file to write.")],
    model: Annotated[str | None, typer.Option(metavar="URI", help="An MLflow model, in place of the champion.")] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score raw rows with the champion, without Spark."""
    with _command(as_json, verbose) as result:
        result |= commands.predict(commands.load(file, overrides), source, target, model)


@app.command()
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
    with _command(as_json, verbose) as result:
        pipeline, days = commands.load(file, overrides), _days(date, start, end)
        from recmill.status import store_status
        from recmill.status_view import show_status

        result |= store_status(pipeline, days)
        if not as_json:
            show_status(result, pipeline.data.name, bool(days))


@app.command()
def gc(file: File, dry_run: DryRun = False, overrides: Set = None, as_json: Json = False) -> None:
    """Apply `retention` to the store, and remove files that nothing needs."""
    with _command(as_json) as result:
        pipeline = commands.load(file, overrides)
        from recmill.housekeeping import collect_garbage

        result |= collect_garbage(pipeline, dry_run)


@app.command()
def ui(file: File, port: Annotated[int, typer.Option(min=1, max=65535)] = 5000, overrides: Set = None) -> None:
    """Open the pipeline's runs and models in MLflow, on 127.0.0.1."""
    with _command():
        commands.ui(commands.load(file, overrides), port)


@data_app.command()
def get(
    name: Annotated[str, typer.Argument(help="movietweetings, kuairand or criteo.", show_default=False)],
    folder: Annotated[Path | None, typer.Option("--to", help="Where to put it.", show_default="data/NAME")] = None,
    mirror: Annotated[str | None, typer.Option(metavar="URL", help="Fetch the same files from here instead.")] = None,
    as_json: Json = False,
) -> None:
    """Download a public data set from its publisher, and write a pipeline file beside it."""
    with _command(as_json) as result:
        from recmill.examples.datasets import get_dataset

        result |= get_dataset(name, folder or Path("data", name), mirror)


def main() -> None:
    try:
        app(prog_name="recmill")
    except environment.ShadowedPackage as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
