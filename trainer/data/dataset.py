"""A store's rows as one model trains and is evaluated on them. A model family names the class that suits it."""

import pkgutil
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import ClassVar

from features.config.feature_set import FeatureSet
from features.store.manifest import Manifest
from features.store.store import Store
from trainer.batch.columns import KeyMaps
from trainer.config.pipeline import Pipeline
from trainer.config.segments import TrainingPhase
from trainer.data.batches import RowBatch
from trainer.data.stored_rows import StoredRows
from trainer.data.window_rows import ReadingRank
from trainer.families.family import ModelFamily


@dataclass(frozen=True)
class EpochBatches:
    """The batches that are left of one epoch."""

    batches: Generator[RowBatch, None, None]
    positions_per_batch: int
    """About how far each batch advances `RowBatch.position`."""


class StoreDataset:
    """Every row, in batches of `train.batch_size` times `train.accumulate`.

    `features` and `label` are the model's, which for an older version may differ from the pipeline's.
    """

    positives_only: ClassVar[bool] = False

    def __init__(
        self, pipeline: Pipeline, manifests: Mapping[date, Manifest], features: FeatureSet, label: str
    ) -> None:
        self.pipeline = pipeline
        self.rows = StoredRows(Store(pipeline.data.store), manifests, features, label, self.positives_only)

    @classmethod
    def check_days(cls, pipeline: Pipeline, days: Sequence[Manifest], will_train: bool) -> None:
        """Raises, before a job begins, if these days lack anything that the family needs beside the features."""

    def train_batches(
        self, phase: TrainingPhase, columns: Sequence[str], maps: KeyMaps, reading_rank: ReadingRank, gathered: bool
    ) -> EpochBatches:
        """Reads on from the phase's epoch and position. The other arguments are those of `StoredRows.batches`."""
        settings = self.pipeline.train
        size = settings.batch_size * settings.accumulate
        max_ids = (settings.batch_cost or 0) * settings.accumulate
        batches = self.rows.batches(
            phase.segments,
            columns,
            maps,
            size,
            max_ids,
            phase.order,
            phase.epoch,
            phase.position,
            reading_rank,
            gathered,
        )
        return EpochBatches(batches, size)


def dataset_class(family: ModelFamily) -> type[StoreDataset]:
    """Imports and returns the family's dataset class."""
    return pkgutil.resolve_name(family.dataset)
