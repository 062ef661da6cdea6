"""`recmill compare`: loads the two models that the arguments name, and evaluates both on the same rows."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from features.columns.days import Days
from features.runtime.errors import RecmillError
from recmill import environment
from recmill.api import commands
from trainer.config.pipeline import Pipeline


def compare_models(
    a: str, b: str, days: Days, file: Path | None = None, slices: Sequence[str] = (), group: str | None = None
) -> dict[str, Any]:
    """Evaluates two models on the same rows, and returns the JSON of `recmill compare`.

    `a` and `b` are each a pipeline file, perhaps with @VERSION or @ALIAS, or else a model's URI or folder.
    The rows come from the store of `file`, or else of the first pipeline file among the two.
    """
    matches = [re.fullmatch(r"(?P<file>.+\.ya?ml)(?:@(?P<version>[\w-]+))?", name) for name in (a, b)]
    pipelines = [commands.load_pipeline(Path(match["file"])) if match else None for match in matches]
    rows_pipeline = commands.load_pipeline(file) if file else pipelines[0] or pipelines[1]
    if not rows_pipeline:
        raise RecmillError("Give --pipeline, or a pipeline file as one of the two: its store has the rows.")
    environment.require_training()
    from trainer.jobs import compare
    from trainer.tracking.loading import load_scorer

    uris = {}
    scorers = {}
    for side, name, match, pipeline in zip("ab", (a, b), matches, pipelines, strict=True):
        uris[side] = _model_uri(pipeline, match["version"]) if pipeline and match else name
        scorers[f"{side.upper()} ({uris[side]})"] = load_scorer(uris[side], (pipeline or rows_pipeline).tracking_uri)
    return uris | compare.compare(rows_pipeline, scorers, days, slices, group)


def _model_uri(pipeline: Pipeline, version_or_alias: str | None) -> str:
    """Returns the URI of a version or alias. The default is the champion, or the newest version if there is none."""
    from trainer.tracking.registry import Registry

    registry = Registry(pipeline)
    if version_or_alias is None:
        version = registry.champion() or registry.newest()
    elif version_or_alias == "latest":
        version = registry.newest()
    elif version_or_alias.isdecimal():
        return f"models:/{registry.name}/{version_or_alias}"
    else:
        return registry.alias_uri(version_or_alias)
    if not version:
        raise RecmillError(f"{registry.name} has no versions yet. Train one with recmill train.")
    return f"models:/{registry.name}/{version.number}"
