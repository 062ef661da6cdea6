"""Prints the result of `recmill semantic-ids`."""

from collections.abc import Mapping
from typing import Any

from features.runtime.console import PlainConsole
from recmill.text_tables import text_table


def show_semantic_ids(report: Mapping[str, Any]) -> None:
    """Prints how evenly each codebook is used, how many items collide, and the YAML that joins the codes."""
    rows = []
    for number, level in enumerate(report["levels"], 1):
        used, largest, error = (f"{level[key]:.1%}" for key in ("used", "largest_share", "error"))
        rows.append([str(number), f"{level['codes']:,}", used, f"{level['perplexity']:,.1f}", largest, error])
    PlainConsole().print(text_table(["level", ">codes", ">used", ">perplexity", ">largest share", ">error left"], rows))
    print(
        f"Collisions: {report['collision_rate']:.1%} of items, and at most {report['largest_bucket']:,} with the same "
        f"codes. Reassigned: {report['reassigned']:,}. With an ordinal above 0: {report['with_ordinal']:,}."
    )
    print(f"\nTo use the codes as features, add to the pipeline file:\n\n{report['join']}", end="")
