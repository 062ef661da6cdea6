"""Commands for a first look: demo, init, check and data get."""

from pathlib import Path
from typing import Annotated

import typer

from recmill.api import commands
from recmill.cli.execution import running_command
from recmill.cli.options import Json, Master, Overrides, PipelinePath, Verbose

DATA_SETS_HELP = "movietweetings, movielens, kuairand, criteo, yambda, yambda-5b or yambda-simulated."


def demo(
    folder: Annotated[Path, typer.Argument(help="Where to put the shop's files.")] = Path("recmill-demo"),
    data_only: Annotated[bool, typer.Option("--data-only", help="Write the logs and the pipeline, and stop.")] = False,
    recommend: Annotated[
        bool, typer.Option("--recommend", help="Also retrieve items for a user, and rank them.")
    ] = False,
    stream: Annotated[bool, typer.Option("--stream", help="Also learn a new item from a mock Kafka.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run the whole path on two weeks of a simulated shop."""
    with running_command(as_json, verbose) as result:
        from recmill.demo.ranking import run_demo

        result.update(run_demo(folder, verbose, data_only, recommend, stream))


def init(
    data: Annotated[
        str | None,
        typer.Argument(metavar="[FILE]", help="Events: a file, folder or glob. It may hold {dt}.", show_default=False),
    ] = None,
    output: Annotated[Path, typer.Option(help="The pipeline file to write.")] = Path("pipeline.yaml"),
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of event times.")] = None,
    time_format: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="How --time is written: s, ms, or such as %y%m%d%H.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="The encoding of a text file, such as cp1252.")] = "utf-8",
    from_tzrec: Annotated[
        Path | None, typer.Option(metavar="CONFIG", help="Convert this TorchEasyRec configuration. FILE is optional.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Profile a data file and draft a pipeline for it, or convert a TorchEasyRec configuration."""
    with running_command(as_json) as result:
        from features.runtime.errors import RecmillError

        if from_tzrec and label:
            raise RecmillError("--label does not go with --from-tzrec: the labels are the configuration's.")
        if from_tzrec and (time_format or encoding != "utf-8"):
            raise RecmillError("--time-format and --encoding do not go with --from-tzrec: add them to its output.")
        if from_tzrec:
            from recmill.drafting.tzrec.convert import convert_config

            result.update(convert_config(from_tzrec, data, output, time))
        elif data:
            from recmill.drafting.from_sample import draft_pipeline

            result.update(draft_pipeline(data, output, label, time, time_format, encoding))
        else:
            raise RecmillError("Name a FILE of events, or a configuration with --from-tzrec.")


def check(
    file: PipelinePath,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Also try imports and storage on Spark's executors.")
    ] = False,
    master: Master = "local[*]",
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Try a pipeline on a sample of its data, and leave nothing written."""
    with running_command(as_json, verbose) as result:
        pipeline = commands.load_pipeline(file, overrides)
        from recmill.api.check import check_pipeline

        # The cluster comes first: a JVM that the sample had started would keep its own settings.
        if cluster:
            result.update({"cluster": commands.check_cluster(pipeline, master, verbose)})
        result.update(check_pipeline(pipeline, verbose))


def schema(
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it to this file instead.")] = None,
) -> None:
    """Print the JSON Schema of the pipeline file."""
    with running_command():
        from recmill.schema import SCHEMA_FILE, write_schema

        if output:
            write_schema(output)
        else:
            typer.echo(SCHEMA_FILE.read_bytes(), nl=False)


def get_data(
    name: Annotated[str, typer.Argument(help=DATA_SETS_HELP, show_default=False)],
    folder: Annotated[Path | None, typer.Option("--to", help="Where to put it.", show_default="data/NAME")] = None,
    mirror: Annotated[str | None, typer.Option(metavar="URL", help="Fetch the same files from here instead.")] = None,
    as_json: Json = False,
) -> None:
    """Download a public data set from its publisher, and write a pipeline file beside it."""
    with running_command(as_json) as result:
        from recmill.examples.datasets import get_dataset

        result.update(get_dataset(name, folder or Path("data", name), mirror))
