"""Commands that export a model and score with it."""

from pathlib import Path
from typing import Annotated

import typer

from recmill import commands
from recmill.cli.frame import (
    Date,
    End,
    File,
    Json,
    Master,
    Set,
    Start,
    Verbose,
    command,
    days_of,
)

OptionalFile = Annotated[
    Path | None, typer.Argument(metavar="[PIPELINE]", help="The pipeline file. --model needs none.", show_default=False)
]
Model = Annotated[
    str | None, typer.Option(metavar="URI", help="An MLflow model or a folder, in place of the champion.")
]
MEMORY = "What the model may take of each device, in GiB or with a unit."
Memory = Annotated[str | None, typer.Option(metavar="80,40,40", help=f"Shard the tables. {MEMORY}")]
Devices = Annotated[str | None, typer.Option(metavar="cuda:0,cpu", help="The device of each shard.")]
Ranker = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Order what is retrieved by this model's champion, or by a URI's model."),
]


def export(
    file: File,
    checkpoint: Annotated[str, typer.Option(metavar="N", help="A number, latest or best.")] = "latest",
    precision: Annotated[
        str | None,
        typer.Option(metavar="P", help="Of the tables: fp32, fp16, int8, int4 or int2.", show_default="fp32"),
    ] = None,
    dense: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="module, export (torch.export) or aot (AOTInductor).", show_default="module"),
    ] = None,
    output: Annotated[str | None, typer.Option(metavar="FOLDER", help="Write it here, and register nothing.")] = None,
    streamed: Annotated[
        bool, typer.Option("--stream", help="Take the stream's checkpoint. It needs --output.")
    ] = False,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export a checkpoint, check it on real rows, and register it as the next version."""
    with command(as_json, verbose) as result:
        chosen = [f"export.{key}={value}" for key, value in (("precision", precision), ("dense", dense)) if value]
        result |= commands.export(commands.load(file, [*(overrides or ()), *chosen]), checkpoint, output, streamed)


def refresh(
    file: File,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The day.", show_default="the newest")] = None,
    model: Model = None,
    scheduled: Annotated[
        bool, typer.Option("--scheduled", help="A model that cannot take the new state is no error.")
    ] = False,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Give the champion the store's newest side tables and point-in-time state."""
    with command(as_json, verbose) as result:
        result |= commands.refresh(commands.load(file, overrides), days_of(date, None, None), model, scheduled)


def predict(
    file: File,
    source: Annotated[str, typer.Option("--input", metavar="FILE", help="Raw rows: CSV, JSON, parquet or ORC.")],
    target: Annotated[str, typer.Option("--output", metavar="PATH", help="The parquet file to write.")],
    model: Model = None,
    memory: Memory = None,
    devices: Devices = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score raw rows with the champion, without Spark."""
    with command(as_json, verbose) as result:
        result |= commands.predict(commands.load(file, overrides), source, target, model, memory, devices)


def recommend(
    file: File,
    source: Annotated[str, typer.Option("--input", metavar="FILE", help="A row for each user: CSV, JSON or parquet.")],
    target: Annotated[str, typer.Option("--output", metavar="PATH", help="The parquet file to write.")],
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="How many items each user gets.")] = 10,
    exclude: Annotated[str | None, typer.Option(metavar="COLUMN", help="Has each user's items to leave out.")] = None,
    separator: Annotated[str, typer.Option(help="Between those items, where they are one text.")] = "|",
    keep_seen: Annotated[bool, typer.Option("--keep-seen", help="Overrule retrieval.exclude_seen.")] = False,
    ranker: Ranker = None,
    model: Model = None,
    memory: Memory = None,
    devices: Devices = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Recommend items to each user in a file, with a retrieval model's champion."""
    with command(as_json, verbose) as result:
        pipeline, asked = commands.load(file, overrides), (k, exclude, separator, keep_seen, ranker)
        result |= commands.recommend(pipeline, source, target, *asked, model, memory, devices)


def score(
    file: File,
    date: Date = None,
    start: Start = None,
    end: End = None,
    model: Model = None,
    output: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where the days' folders go.", show_default="<store>/scores")
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the scores that another model gave a day.")] = False,
    master: Master = "local[*]",
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score days of the store with the champion, on Spark."""
    with command(as_json, verbose) as result:
        result |= commands.score(
            commands.load(file, overrides), days_of(date, start, end), model, output, master, verbose, keep
        )


def serve(
    file: OptionalFile = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    alias: Annotated[str | None, typer.Option(help="The alias to follow.", show_default="champion")] = None,
    model: Model = None,
    ranker: Ranker = None,
    memory: Memory = None,
    devices: Devices = None,
    token: Annotated[str | None, typer.Option(envvar="RECMILL_TOKEN", help="A bearer token to ask for.")] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve beyond loopback without a token.")
    ] = False,
    overrides: Set = None,
    verbose: Verbose = False,
) -> None:
    """Score or recommend over HTTP with the champion, and with each new one as it comes."""
    with command(False, verbose):
        from trainer.server.address import require_loopback

        if not (token or allow_unauthenticated):
            require_loopback(host, port)
        pipeline = commands.load_optional(file, overrides)
        commands.serve(pipeline, model, alias, memory, devices, host, port, token, ranker)


def shard_plan(
    memory: Annotated[str, typer.Option(metavar="80,40,40", help=MEMORY, show_default=False)],
    file: OptionalFile = None,
    buckets: Annotated[int | None, typer.Option(min=1, help="Plan one table of this many buckets.")] = None,
    model: Model = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show how a model's tables would be shared among devices."""
    with command(as_json, verbose) as result:
        from features.runtime.errors import RecmillError
        from features.runtime.sizes import parse_memory_sizes
        from recmill.shard_view import plan_of_buckets, plan_of_model, show_plan

        memories = parse_memory_sizes(memory)
        if bool(buckets) == bool(file or model):
            raise RecmillError("Give either --buckets, or a pipeline file or --model.")
        if buckets:
            result |= plan_of_buckets(buckets, memories)
        else:
            result |= plan_of_model(commands.load_optional(file, overrides), model, memories)
        if not as_json:
            show_plan(result)
