"""Commands that use a retrieval model: recommend and semantic-ids."""

from typing import Annotated

import typer

from recmill import environment
from recmill.api import commands
from recmill.cli.execution import running_command
from recmill.cli.options import Json, ModelUri, Overrides, PipelinePath, Verbose
from recmill.cli.scoring import Devices, Memory, Ranker


def recommend(
    file: PipelinePath,
    source: Annotated[str, typer.Option("--input", metavar="FILE", help="A row for each user: CSV, JSON or parquet.")],
    target: Annotated[str, typer.Option("--output", metavar="PATH", help="The parquet file to write.")],
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="How many items each user gets.")] = 10,
    exclude: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of each user's items to leave out.")
    ] = None,
    separator: Annotated[str, typer.Option(help="The separator of a text --exclude column.")] = "|",
    keep_seen: Annotated[bool, typer.Option("--keep-seen", help="Overrule retrieval.exclude_seen.")] = False,
    ranker: Ranker = None,
    model: ModelUri = None,
    memory: Memory = None,
    devices: Devices = None,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Recommend items to each user in a file, with a retrieval model's champion."""
    with running_command(as_json, verbose) as result:
        pipeline = commands.load_pipeline(file, overrides)
        result.update(
            commands.recommend(
                pipeline, source, target, k, exclude, separator, keep_seen, ranker, model, memory, devices
            )
        )


def semantic_ids(
    file: PipelinePath,
    output: Annotated[
        str | None, typer.Option(metavar="PATH", help="The parquet file of codes.", show_default="semantic_ids.parquet")
    ] = None,
    vectors: Annotated[
        str | None, typer.Option(metavar="FILE", help="Ids and vectors, in place of the champion's.")
    ] = None,
    model: ModelUri = None,
    refit: Annotated[bool, typer.Option("--refit", help="Fit the codebooks again. Every code changes.")] = False,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Give each item a few short codes from its vector, to join back as features."""
    with running_command(as_json, verbose) as result:
        pipeline = commands.load_pipeline(file, overrides)
        environment.require_scoring()
        from recmill.cli.views.semantic_ids import show_semantic_ids
        from trainer.semantic.job import assign_codes

        result.update(assign_codes(pipeline, output, vectors, model, refit))
        if not as_json:
            show_semantic_ids(result)
