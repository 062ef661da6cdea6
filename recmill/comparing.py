"""`recmill compare`: finds the two models, and draws the result."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from features.columns.days import Days
from features.runtime.console import PlainConsole, plural
from features.runtime.errors import RecmillError
from recmill import commands, environment
from recmill.status_view import plain_table
from trainer.config.pipeline import Pipeline
from trainer.config.sections.tasks import higher_is_better


def compare(
    a: str, b: str, days: Days, file: Path | None = None, slices: Sequence[str] = (), group: str | None = None
) -> dict[str, Any]:
    """Each model is a pipeline file, perhaps with @VERSION or @ALIAS, or else a URI or a folder."""
    named = [re.fullmatch(r"(.+\.ya?ml)(?:@([\w-]+))?", own) for own in (a, b)]
    owners = [commands.load(Path(own[1])) if own else None for own in named]
    if not (pipeline := commands.load(file) if file else next(filter(None, owners), None)):
        raise RecmillError("Give --pipeline, or a pipeline file as one of the two: its store has the rows.")
    environment.require_training()
    from trainer.evaluation import comparison
    from trainer.tracking.registry import load_scorer

    uris = [
        _uri(owner, own[2]) if owner and own else text for owner, own, text in zip(owners, named, (a, b), strict=True)
    ]
    models = {
        f"{role} ({uri})": load_scorer(uri, (owner or pipeline).tracking_uri)
        for role, uri, owner in zip("AB", uris, owners, strict=True)
    }
    return {"a": uris[0], "b": uris[1]} | comparison.compare(pipeline, models, days, slices, group)


def _uri(pipeline: Pipeline, which: str | None) -> str:
    """By default the champion, or before there is one, the newest version."""
    from trainer.tracking.registry import Registry

    registry = Registry(pipeline)
    if which and which != "latest":
        return f"models:/{registry.name}/{which}" if which.isdecimal() else registry.alias_uri(which)
    if not (version := (None if which else registry.champion()) or registry.newest()):
        raise RecmillError(f"{registry.name} has no versions yet. Train one with recmill train.")
    return f"models:/{registry.name}/{version.number}"


def show_comparison(result: Mapping[str, Any]) -> None:
    console = PlainConsole()
    console.print(f"A is {result['a']}, and B is {result['b']}.")
    figures = [">A", ">B", ">B - A", ">95% interval", "better"]
    lines = [[name, *_cells(name, own)] for name, own in result["metrics"].items()]
    console.print(plain_table([plural(result["rows"], result["unit"]), *figures], lines))
    lead = next(iter(result["metrics"]))
    for name, values in result["slices"].items():
        lines = [[value, f"{own['rows']:,}", *_cells(lead, own["metrics"].get(lead))] for value, own in values.items()]
        console.print(f"{lead} by {name}:")
        console.print(plain_table(["", ">rows", *figures], lines))


def _cells(metric: str, own: Mapping[str, Any] | None) -> list[str]:
    if not own:
        return [""] * 5
    figures = [f"{own['a']:.4f}", f"{own['b']:.4f}", f"{own['difference']:+.4f}"]
    if own["low"] is None:
        return [*figures, "", ""]
    better = "" if own["low"] <= 0 <= own["high"] else "AB"[(own["difference"] > 0) == higher_is_better(metric)]
    return [*figures, f"{own['low']:+.4f} to {own['high']:+.4f}", better]
