"""`recmill eval`: scores a version or a checkpoint on days of the store."""

import tempfile
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from features.columns.days import Days, describe_days
from features.io.locations import Location
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.store.manifest import Manifest
from features.store.store import Store
from trainer.config.pipeline import MetricColumns, Pipeline
from trainer.config.sections.serving import ExportSpec
from trainer.config.segments import Segment, unseen_segments, without_trained_rows
from trainer.data.holdout import filled_days
from trainer.data.rows import StoredRows
from trainer.evaluation.scoring import score_rows
from trainer.export.source import ExportSource, missing_for_scoring
from trainer.export.writing import write_export
from trainer.retrieval.evaluation import score_export
from trainer.serving.scorer import Scorer
from trainer.serving.stored.export import LocationFolder
from trainer.tracking.loading import load_scorer
from trainer.tracking.registry import Registry


def evaluate(pipeline: Pipeline, days: Days, checkpoint: str | None, model: str | None) -> dict[str, Any]:
    """By default the newest version. With no days, on the rows since its first day that it has not trained on."""
    store, registry = Store(pipeline.data.store), Registry(pipeline)
    manifests = store.manifests()
    if checkpoint:
        scorer, name = _of_checkpoint(ExportSource.from_checkpoint(pipeline, checkpoint))
    else:
        newest = None if model else registry.newest()
        if not (name := model or (f"models:/{registry.name}/{newest.number}" if newest else "")):
            raise RecmillError(f"{registry.name} has no versions yet. Train one, or give --checkpoint latest.")
        scorer = load_scorer(name, registry.uri)

    trained, filled = scorer.record.trained, filled_days(manifests, days)
    segments = [Segment(day) for day in filled if day in days] if days else unseen_segments(filled, trained)
    if not segments:
        raise RecmillError(f"{name} has trained on all of the store's rows since it began. Name days to score it on.")
    if changes := missing_for_scoring(scorer.record, segments, manifests):
        raise RecmillError(f"These days were not built with the model's {', '.join(changes)}, so it cannot score them.")
    if seen := [segment.day for segment in segments if without_trained_rows([segment], trained) != [segment]]:
        warn(f"the model has trained on rows of {describe_days(seen)}, so these figures are too good.")
    say(f"Scoring {name} on {describe_days([segment.day for segment in segments])}.")
    if scorer.record.retrieval:
        result = score_export(pipeline, scorer, store, manifests, segments)
    else:
        result = score_stored(scorer, store, manifests, segments, pipeline.metric_columns_for(scorer.features))
    return result | {"model": name, "days": [str(s.day) for s in segments], "trained_days": list(map(str, seen))}


def score_stored(
    scorer: Scorer, store: Store, manifests: Mapping[date, Manifest], segments: Sequence[Segment], wanted: MetricColumns
) -> dict[str, Any]:
    rows = StoredRows(store, manifests, scorer.features, scorer.record.label)
    return score_rows(rows, segments, scorer.maps, scorer.tasks, lambda own: scorer.outputs(own.unpack()), wanted)


def _of_checkpoint(origin: ExportSource) -> tuple[Scorer, str]:
    with tempfile.TemporaryDirectory() as folder:
        export = write_export(LocationFolder(Location.of(folder)), origin, ExportSpec())
        return Scorer(export), f"checkpoint {origin.checkpoint.number}"
