"""Commands that export a model and score with it."""

from pathlib import Path
from typing import Annotated

import typer

from recmill.api import commands
from recmill.cli.execution import running_command
from recmill.cli.options import Date, End, Json, Master, ModelUri, Overrides, PipelinePath, Start, Verbose, parse_days

OptionalPipelinePath = Annotated[
    Path | None,
    typer.Argument(metavar="[PIPELINE]", help="The pipeline file. Optional with --model.", show_default=False),
]
MEMORY_HELP = "The memory budget of each device, in GiB or with a unit."
Memory = Annotated[str | None, typer.Option(metavar="80,40,40", help=f"Shard the tables. {MEMORY_HELP}")]
Devices = Annotated[str | None, typer.Option(metavar="cuda:0,cpu", help="The device of each shard.")]
Ranker = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Re-rank the retrieved items with this model: a registered name or a URI."),
]


def export(
    file: PipelinePath,
    checkpoint: Annotated[str, typer.Option(metavar="N", help="A number, latest or best.")] = "latest",
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="P",
            help="The precision of the embedding tables: fp32, fp16, int8, int4 or int2.",
            show_default="fp32",
        ),
    ] = None,
    dense: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="The format of the dense layers: module, export (torch.export) or aot (AOTInductor).",
            show_default="module",
        ),
    ] = None,
    output: Annotated[str | None, typer.Option(metavar="FOLDER", help="Write it here, and register nothing.")] = None,
    streamed: Annotated[
        bool, typer.Option("--stream", help="Export the streaming job's checkpoint. It needs --output.")
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export a checkpoint, check it on real rows, and register it as the next version."""
    with running_command(as_json, verbose) as result:
        export_overrides = [
            f"export.{key}={value}" for key, value in (("precision", precision), ("dense", dense)) if value
        ]
        result.update(
            commands.export(
                commands.load_pipeline(file, [*(overrides or ()), *export_overrides]), checkpoint, output, streamed
            )
        )


def refresh(
    file: PipelinePath,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The day.", show_default="the newest")] = None,
    model: ModelUri = None,
    scheduled: Annotated[
        bool, typer.Option("--scheduled", help="Do not fail if the model cannot use the new state.")
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Give the champion the store's newest side tables and point-in-time state."""
    with running_command(as_json, verbose) as result:
        result.update(commands.refresh(commands.load_pipeline(file, overrides), parse_days(date), model, scheduled))


def predict(
    file: PipelinePath,
    source: Annotated[str, typer.Option("--input", metavar="FILE", help="Raw rows: CSV, JSON, parquet or ORC.")],
    target: Annotated[str, typer.Option("--output", metavar="PATH", help="The parquet file to write.")],
    model: ModelUri = None,
    memory: Memory = None,
    devices: Devices = None,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score raw rows with the champion, without Spark."""
    with running_command(as_json, verbose) as result:
        result.update(commands.predict(commands.load_pipeline(file, overrides), source, target, model, memory, devices))


def score(
    file: PipelinePath,
    date: Date = None,
    start: Start = None,
    end: End = None,
    model: ModelUri = None,
    output: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where the days' folders go.", show_default="<store>/scores")
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Skip days that another model has scored.")] = False,
    master: Master = "local[*]",
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score days of the store with the champion, on Spark."""
    with running_command(as_json, verbose) as result:
        result.update(
            commands.score(
                commands.load_pipeline(file, overrides),
                parse_days(date, start, end),
                model,
                output,
                master,
                verbose,
                keep,
            )
        )


def serve(
    file: OptionalPipelinePath = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    alias: Annotated[str | None, typer.Option(help="The alias to follow.", show_default="champion")] = None,
    model: ModelUri = None,
    ranker: Ranker = None,
    memory: Memory = None,
    devices: Devices = None,
    token: Annotated[str | None, typer.Option(envvar="RECMILL_TOKEN", help="A bearer token to ask for.")] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve beyond loopback without a token.")
    ] = False,
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Score or recommend over HTTP with the champion, and with each new one as it comes."""
    with running_command(verbose=verbose):
        from trainer.server.address import require_loopback

        if not (token or allow_unauthenticated):
            require_loopback(host, port)
        pipeline = commands.load_optional(file, overrides)
        commands.serve(pipeline, model, alias, memory, devices, host, port, token, ranker)


def shard_plan(
    memory: Annotated[str, typer.Option(metavar="80,40,40", help=MEMORY_HELP, show_default=False)],
    file: OptionalPipelinePath = None,
    buckets: Annotated[int | None, typer.Option(min=1, help="Plan one table of this many buckets.")] = None,
    model: ModelUri = None,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show how a model's tables would be split across devices."""
    with running_command(as_json, verbose) as result:
        from features.runtime.errors import RecmillError
        from features.runtime.sizes import parse_memory_sizes
        from recmill.api.shard_plan import plan_of_buckets, plan_of_model
        from recmill.cli.views.shard_plan import show_plan

        device_budgets = parse_memory_sizes(memory)
        if bool(buckets) == bool(file or model):
            raise RecmillError("Give either --buckets, or a pipeline file or --model.")
        if buckets:
            result.update(plan_of_buckets(buckets, device_budgets))
        else:
            result.update(plan_of_model(commands.load_optional(file, overrides), model, device_budgets))
        if not as_json:
            show_plan(result)
