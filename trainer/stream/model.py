"""The model as the stream trains it: it admits ids, scores each batch, learns it, and notes which rows have changed."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date

import numpy as np
import pyarrow as pa
import torch

from features.columns.times import to_datetime
from features.engine.key_counts import count_keys
from features.runtime.errors import RecmillError
from trainer.batch.columns import has_weights
from trainer.batch.feature_batch import FeatureBatch
from trainer.batch.packed_batch import PackedBatch
from trainer.data.batches import RowBatch
from trainer.embeddings.oov_training import as_known
from trainer.embeddings.table import scoring_map
from trainer.export.tables import encode_rows
from trainer.serving.stored import deltas
from trainer.serving.stored.row_format import RowFormat
from trainer.step.train_step import Diverged, TrainStep
from trainer.stream.admission import Admission
from trainer.stream.dead_letter import Reject, rejects_of

LARGEST_OUTPUT = 1e12
"""A row that gets more has numbers that would wreck the weights, at every restart anew."""
SINCE_EXPORT, SINCE_DELTA = 1, 2


class StreamedModel:
    """Every rank makes the same calls. `changed` has each table's rows that differ from the daily model's."""

    def __init__(
        self, learner: TrainStep, admissions: Mapping[str, Admission], changed: Mapping[str, np.ndarray]
    ) -> None:
        self.learner, self.admissions, self.features = learner, admissions, learner.features
        self.batch = learner.settings.batch_size * learner.settings.accumulate
        self.marks = {name: np.zeros(height, np.uint8) for name, height in self.features.table_heights().items()}
        for name, rows in changed.items():
            self.marks[name][rows] = SINCE_EXPORT
        fields = [self.features.features[name] for name in self.features.sparse_features]
        self._form = any(map(has_weights, fields)), any(own.stepped for own in fields)
        self.loss = 0.0

    def learn(self, rows: pa.Table, day: date, rejects: list[Reject]) -> tuple[pa.Table, np.ndarray]:
        """Gives the rows that it has learnt, and their outputs from just before."""
        learner = self.learner
        self._admit(rows, day)
        examples = FeatureBatch.from_columns(rows, self.features, learner.tables.owners)
        others, outputs = rows.select(list(dict.fromkeys(learner.objective.target_columns))), []
        self._note(examples)
        for start in range(0, len(rows), self.batch):
            own = slice(start, min(start + self.batch, len(rows)))
            batch, targets = examples[own], others[own]
            outputs.append(self._outputs(batch))
            if not (sound := _are_sound(outputs[-1])).all():
                batch, targets = batch.take(np.flatnonzero(sound)), targets.filter(sound)
            if len(batch):
                self.loss += learner.step(
                    learner.objective.prepare(RowBatch(PackedBatch.pack(batch, *self._form), targets, 0), 1)
                )()
        if not (sound := _are_sound(found := np.concatenate(outputs))).all():
            if not _are_sound(self._outputs(examples[0:0].padded(1))).all():  # of an empty row, so it is the model
                raise Diverged(learner.steps)
            rejects += rejects_of(rows.filter(~sound), "its numbers are too large for the model")
        return rows.filter(sound), found[sound]

    def _admit(self, rows: pa.Table, day: date) -> None:
        for name, admission in self.admissions.items():
            table = self.learner.tables[name]
            changed, owners = (
                admission.advance(count_keys(self.features, name, rows, day), day),
                admission.ledger.owners,
            )
            assert table.map
            if len(moved := changed[owners[changed] != table.map.owners[changed]]):
                with self.learner.tables.sharded.opened():
                    table.reassign(moved, owners[moved], f"stream {self.learner.steps}")
                self.marks[name][moved] = SINCE_EXPORT | SINCE_DELTA

    def _note(self, examples: FeatureBatch) -> None:
        """An id's first event also teaches its bucket's unknown row."""
        for field, bags in examples.bags.items():
            name, spec = self.features.table_of(field), self.features.features[field].zch
            unknown = [spec.layout.unknown_rows(bags.ids // spec.layout.bucket_rows)] if spec else []
            for rows in (bags.ids, *unknown):
                self.marks[name][rows] = SINCE_EXPORT | SINCE_DELTA

    def _outputs(self, batch: FeatureBatch) -> np.ndarray:
        tables = self.learner.tables
        bags = {name: as_known(own, tables[self.features.table_of(name)]) for name, own in batch.bags.items()}
        return self.learner.outputs(PackedBatch.pack(replace(batch, bags=bags), *self._form))

    def changed(self, name: str, mark: int = SINCE_EXPORT) -> np.ndarray:
        return np.flatnonzero(self.marks[name] & mark)

    def delta(self, whole: bool, form: RowFormat, trained_rows: int, time: int) -> deltas.Delta | None:
        """Only the first rank gets it."""
        learner, tables = self.learner, {}
        for name, table in learner.tables.items():
            rows = self.changed(name, SINCE_EXPORT if whole else SINCE_DELTA)
            self.marks[name][rows] = SINCE_EXPORT
            with learner.tables.sharded.opened():
                held = [(own, own.block.holds(rows)) for own in table.shards]
                ours = [(own.block, had, own.take(rows[had])["weight"].float().cpu()) for own, had in held]
            vectors = torch.zeros(len(rows), form.dim)
            for block, had, values in (each for theirs in learner.ranks.all_gather(ours) for each in theirs):
                vectors[torch.from_numpy(had), block.column : block.column + block.columns] = values
            if not vectors.isfinite().all():
                raise Diverged(learner.steps)
            if (content := encode_rows(vectors, form)) is None:
                raise RecmillError(f"Table {name} has values too large for {form.precision}. Export it as fp32.")
            keys = scoring_map(table.map.owners[rows], table.marks["updated"][rows]) if table.map else None
            tables[name] = deltas.DeltaRows(
                rows, content.contiguous().numpy().view(np.uint8).reshape(-1, form.bytes), keys
            )
        dense = {name: own.detach().cpu().numpy().copy() for name, own in learner.model.state_dict().items()}
        if not all(np.isfinite(own).all() for own in dense.values()):
            raise Diverged(learner.steps)
        record = deltas.DeltaRecord(trained_rows=trained_rows, event_time=to_datetime(time))
        return deltas.Delta(record, dense, tables) if learner.ranks.is_rank0 else None


def _are_sound(outputs: np.ndarray) -> np.ndarray:
    return np.asarray((abs(outputs) < LARGEST_OUTPUT).all(1))
