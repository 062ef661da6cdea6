"""What an export is made from: a checkpoint, and the store as that checkpoint's features see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from features.columns.days import Days
from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.manifest import Manifest
from features.store.store import Store
from trainer.checkpoint.records import Checkpoint, CheckpointRecords
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, unseen_segments
from trainer.data.holdout import filled_days
from trainer.planning.plan import as_stored, definition_of, require_continuity
from trainer.serving.stored.export import ExportRecord


@dataclass(frozen=True)
class ExportSource:
    pipeline: Pipeline
    """With the model's features, and their fitted values."""
    manifests: Mapping[date, Manifest]
    saved: Checkpoint
    newest: Manifest
    """The day whose side tables and point-in-time state travel with the model."""
    holdout: list[Segment]
    records: CheckpointRecords | None = None
    """Where the checkpoint is, if not in the store."""

    @cached_property
    def store(self) -> Store:
        return Store(self.pipeline.data.store)

    @cached_property
    def folder(self) -> Location:
        return (self.records or CheckpointRecords.of(self.store, self.pipeline.data.name)).root / self.saved.folder

    @classmethod
    def named(cls, pipeline: Pipeline, checkpoint: str) -> "ExportSource":
        """Its holdout is every row that has come since its first day, and that it has not trained on."""
        store = Store(pipeline.data.store)
        manifests = store.manifests()
        saved = CheckpointRecords.of(store, pipeline.data.name).named(checkpoint, pipeline.train)
        filled = list(filled_days(manifests, Days()))
        pipeline = as_stored(pipeline, store, manifests, [], filled[-1], saved.lacks(pipeline.data), for_model=True)
        require_continuity(
            saved, definition_of(pipeline) | {"train": saved.definition["train"]}, list(pipeline.data.features)
        )
        if saved.fit_fingerprints != pipeline.data.fit_fingerprints():
            raise RecmillError(
                f"The store has been fitted again since checkpoint {saved.number}, which cannot score it."
            )
        return cls(pipeline, manifests, saved, manifests[filled[-1]], unseen_segments(filled, saved.seen))


def missing_for_scoring(
    record: ExportRecord, segments: Sequence[Segment], manifests: Mapping[date, Manifest]
) -> list[str]:
    """The days, or else the definitions, that a model would need of the store to score these rows."""
    if absent := [str(s.day) for s in segments if s.day not in manifests or not manifests[s.day].rows]:
        return absent
    return sorted({key for segment in segments for key in manifests[segment.day].mismatched_inputs(record.inputs)})
