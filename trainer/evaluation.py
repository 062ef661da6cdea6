"""`recmill eval`: scores a version or a checkpoint on days of the store."""

import tempfile
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from features.console import say, warn
from features.errors import RecmillError
from features.meanings import as_of, differences
from features.store import Store
from features.store.manifest import Manifest
from features.times import Days, describe_days
from trainer.data.holdout import filled_days
from trainer.data.rows import StoredRows
from trainer.export import export
from trainer.loop.checkpoint_records import CheckpointRecords
from trainer.loop.course import as_stored, definition_of, require_continuity
from trainer.metrics.scoring import score_rows
from trainer.segments import Segment, untrained
from trainer.serving.scorer import Scorer
from trainer.settings import MetricColumns, Pipeline
from trainer.tracking.registry import Registry, load_scorer


def evaluate(pipeline: Pipeline, days: Days, checkpoint: str | None, model: str | None) -> dict[str, Any]:
    """By default the newest version. With no days, on the rows since its first day that it has not trained on."""
    store, registry = Store(pipeline.data.store), Registry(pipeline)
    manifests = store.manifests()
    if checkpoint:
        scorer, name = _of_checkpoint(pipeline, store, manifests, checkpoint)
    else:
        newest = None if model else registry.newest()
        if not (name := model or (f"models:/{registry.name}/{newest.number}" if newest else "")):
            raise RecmillError(f"{registry.name} has no versions yet. Train one, or give --checkpoint latest.")
        scorer = load_scorer(name, registry.uri)

    trained, filled = scorer.record.trained, filled_days(manifests, days)
    if days:
        segments = [Segment(day) for day in filled if day in days]
    else:
        later = (day for day in filled if day >= min(trained, default=day))
        segments = untrained(
            (
                Segment(day, split=own.split, part="test") if (own := trained.get(day)) else Segment(day)
                for day in later
            ),
            trained,
        )
        if not segments:
            raise RecmillError(
                f"{name} has trained on all of the store's rows since it began. Name days to score it on."
            )
    if changes := lacking(scorer, segments, manifests):
        raise RecmillError(f"These days were not built with the model's {', '.join(changes)}, so it cannot score them.")
    if seen := [segment.day for segment in segments if untrained([segment], trained) != [segment]]:
        warn(f"the model has trained on rows of {describe_days(seen)}, so these figures are too good.")
    say(f"Scoring {name} on {describe_days([segment.day for segment in segments])}.")
    result = score_stored(scorer, store, manifests, segments, pipeline.metric_columns_for(scorer.features))
    return result | {"model": name, "days": [str(s.day) for s in segments], "trained_days": list(map(str, seen))}


def lacking(scorer: Scorer, segments: Sequence[Segment], manifests: Mapping[date, Manifest]) -> list[str]:
    """The days, or else the definitions, that a model would need of the store to score these rows."""
    if absent := [str(s.day) for s in segments if s.day not in manifests or not manifests[s.day].rows]:
        return absent
    own = scorer.record.inputs
    return sorted({key for s in segments for key in differences(manifests[s.day].inputs_like(own), as_of(own, s.day))})


def score_stored(
    scorer: Scorer, store: Store, manifests: Mapping[date, Manifest], segments: Sequence[Segment], wanted: MetricColumns
) -> dict[str, Any]:
    rows = StoredRows(store, manifests, scorer.features, scorer.record.label)
    return score_rows(rows, segments, scorer.maps, scorer.logits, wanted)


def _of_checkpoint(
    pipeline: Pipeline, store: Store, manifests: Mapping[date, Manifest], which: str
) -> tuple[Scorer, str]:
    records = CheckpointRecords.of(store, pipeline.data.name)
    record, newest = records.named(which, pipeline.train), max(filled_days(manifests, Days()))
    pipeline = as_stored(pipeline, store, manifests, [], newest, record.lacks(pipeline.data), pipeline.label)
    require_continuity(
        record, definition_of(pipeline) | {"train": record.definition["train"]}, list(pipeline.data.features)
    )
    if record.fit_fingerprints != pipeline.data.fit_fingerprints():
        raise RecmillError(f"The store has been fitted again since checkpoint {record.number}, which cannot score it.")
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder), pipeline, records.root / record.folder, record, manifests[newest], [])
        return Scorer(Path(folder)), f"checkpoint {record.number}"
