"""What an export is made from: a checkpoint, and the store with the features that it was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from features.columns.days import Days
from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.manifest import Manifest
from features.store.store import Store
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.checkpoint.records import CheckpointRecords
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, unseen_segments
from trainer.data.holdout import days_with_rows
from trainer.planning.plan import as_stored, definition_of, require_continuity
from trainer.serving.stored.export import ExportRecord


@dataclass(frozen=True)
class ExportSource:
    """A checkpoint, with all that writing and checking its export needs of the store."""

    pipeline: Pipeline
    """The pipeline, reduced to the model's features and with their fitted values."""
    manifests: Mapping[date, Manifest]
    checkpoint: Checkpoint
    state_manifest: Manifest
    """The manifest of the day whose side tables and point-in-time state go into the export."""
    holdout: list[Segment]
    records: CheckpointRecords | None = None
    """Where the checkpoint is, if not with the pipeline's daily checkpoints."""

    @cached_property
    def store(self) -> Store:
        """The pipeline's store."""
        return Store(self.pipeline.data.store)

    @cached_property
    def folder(self) -> Location:
        """The folder with the checkpoint's files."""
        records = self.records or CheckpointRecords.of(self.store, self.pipeline.data.name)
        return records.root / self.checkpoint.folder

    @classmethod
    def from_checkpoint(cls, pipeline: Pipeline, name: str) -> "ExportSource":
        """Finds a checkpoint by its number, or as `latest` or `best`, or raises if the store no longer fits it.

        The holdout is every row since the model's first day that it has not trained on.
        """
        store = Store(pipeline.data.store)
        manifests = store.manifests()
        checkpoint = CheckpointRecords.of(store, pipeline.data.name).find(name, pipeline.train)
        days = list(days_with_rows(manifests, Days()))
        added = checkpoint.added_features(pipeline.data)
        pipeline = as_stored(pipeline, store, manifests, [], days[-1], added, for_model=True)
        definition = definition_of(pipeline) | {"train": checkpoint.definition["train"]}  # optimizers do not matter
        require_continuity(checkpoint, definition, list(pipeline.data.features))
        if checkpoint.fit_fingerprints != pipeline.data.fit_fingerprints():
            raise RecmillError(
                f"The store has been fitted again since checkpoint {checkpoint.number}, which cannot score it."
            )
        return cls(pipeline, manifests, checkpoint, manifests[days[-1]], unseen_segments(days, checkpoint.seen_days))


def missing_for_scoring(
    record: ExportRecord, segments: Sequence[Segment], manifests: Mapping[date, Manifest]
) -> list[str]:
    """Returns what the store lacks for a model to score these segments: days, or else feature or label definitions."""
    days = [segment.day for segment in segments]
    if absent := [str(day) for day in days if day not in manifests or not manifests[day].rows]:
        return absent
    return sorted({key for day in days for key in manifests[day].mismatched_inputs(record.inputs)})
