"""The command that gives items semantic ids."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from recmill import commands, environment
from recmill.cli.frame import File, Json, Set, Verbose, command
from recmill.cli.scoring import Model


def semantic_ids(
    file: File,
    output: Annotated[
        str | None, typer.Option(metavar="PATH", help="The parquet file of codes.", show_default="semantic_ids.parquet")
    ] = None,
    vectors: Annotated[
        str | None, typer.Option(metavar="FILE", help="Ids and vectors, in place of the champion's.")
    ] = None,
    model: Model = None,
    refit: Annotated[bool, typer.Option("--refit", help="Fit the codebooks again. Every code changes.")] = False,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Give each item a few short codes from its vector, to join back as features."""
    with command(as_json, verbose) as result:
        pipeline = commands.load(file, overrides)
        environment.require_scoring()
        from trainer.semantic.job import code_items

        result |= code_items(pipeline, output, vectors, model, refit)
        if not as_json:
            _show(result)


def _show(report: Mapping[str, Any]) -> None:
    from features.runtime.console import PlainConsole
    from recmill.status_view import plain_table

    lines = [
        [
            str(number),
            f"{level['codes']:,}",
            f"{level['used']:.1%}",
            f"{level['perplexity']:,.1f}",
            f"{level['largest_share']:.1%}",
            f"{level['error']:.1%}",
        ]
        for number, level in enumerate(report["levels"], 1)
    ]
    headings = ["level", ">codes", ">used", ">perplexity", ">largest share", ">error left"]
    PlainConsole().print(plain_table(headings, lines))
    print(
        f"Collisions: {report['collision_rate']:.1%} of items, and at most {report['largest_bucket']:,} with the same "
        f"codes. Reassigned: {report['reassigned']:,}. With an ordinal above 0: {report['with_ordinal']:,}."
    )
    print(f"\nTo use the codes as features, add to the pipeline file:\n\n{report['join']}", end="")
