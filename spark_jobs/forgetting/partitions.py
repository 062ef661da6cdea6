"""Finds the rows of forgotten ids in a day's files, and writes those files again without them."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.columns.hashing import NO_KEY, hash_ids, hash_texts
from features.columns.ragged import replace_leaves
from features.config.pipeline import DataPipeline
from features.store.manifest import ROW_ID, ColumnRecord, DataFile, Manifest
from features.store.store import Store
from features.store.suppression import FORGOTTEN_ID, SuppressionList
from spark_jobs.forgetting.id_usage import IdUsage
from spark_jobs.stages.column_statistics import describe_column
from spark_jobs.stages.delayed_labels import write_labels
from spark_jobs.stages.partition_writer import flat_values, write_partition_file

_KEY_SUFFIX = "__key"


@dataclass(frozen=True)
class FileTraces:
    """The traces of the forgotten ids in one file of a partition."""

    day: date
    row_ids: np.ndarray
    """The row ids of the rows that belong to a forgotten id."""
    id_keys: np.ndarray
    """The keys of the forgotten ids that have rows in the file."""
    combo_keys: dict[str, np.ndarray]
    """The keys in those rows, for each of the combo columns that were asked for."""
    in_other_rows: bool
    """Whether other rows name one of the ids, as in a history."""


@dataclass(frozen=True)
class PartitionCleaner:
    """Finds and removes forgotten ids in partition files. `find` and `rewrite` run on executors, once a file."""

    store: Store
    suppression: SuppressionList
    keys_by_column: Mapping[str, np.ndarray]
    """The forgotten keys, by the stored column that identifies a row's id: a ZCH key or `source.keep` column."""

    @classmethod
    def from_pipeline(cls, pipeline: DataPipeline, store: Store, suppression: SuppressionList) -> "PartitionCleaner":
        """Returns a cleaner that looks for the forgotten ids in every stored column that can hold them."""
        keys_by_column = {}
        for column, keys in suppression.keys_by_column(pipeline).items():
            for name in IdUsage(pipeline, column).identifying_features:
                keys_by_column[name + _KEY_SUFFIX] = keys
            if column in pipeline.source.keep:
                keys_by_column[column] = keys
        return cls(store, suppression, keys_by_column)

    def can_search(self, manifest: Manifest) -> bool:
        """Whether the day has any of the columns that identify the forgotten ids' rows."""
        return not self.keys_by_column.keys().isdisjoint(manifest.columns)

    def find(self, manifest: Manifest, file: DataFile, combo_columns: Sequence[str]) -> FileTraces:
        """Returns the file's traces of the ids. It reads only the columns that could name one."""
        tables = _tables_by_key_column(manifest)
        suppressed_columns = [
            column for column, table in tables.items() if len(self.suppression.keys_of("table", table))
        ]
        columns = dict.fromkeys([ROW_ID, *self.keys_by_column, *combo_columns, *suppressed_columns])
        rows = self.store.read_file(manifest.day, file, [name for name in columns if name in manifest.columns])
        id_keys = self._forgotten_key_by_row(rows)
        is_forgotten = id_keys != NO_KEY
        forgotten_rows = rows.filter(is_forgotten)
        other_rows = rows.filter(~is_forgotten)
        return FileTraces(
            day=manifest.day,
            row_ids=forgotten_rows[ROW_ID].to_numpy(),
            id_keys=np.unique(id_keys[is_forgotten]),
            combo_keys={
                name: np.unique(flat_values(forgotten_rows[name])) for name in combo_columns if name in manifest.columns
            },
            in_other_rows=self.suppression.redact_rows(tables, other_rows) is not other_rows,
        )

    def rewrite(self, manifest: Manifest, file: DataFile, run: str) -> tuple[DataFile, dict[str, ColumnRecord]] | None:
        """Removes the ids from a file. Returns its new record and column statistics, or None if no rows are left.

        A file that changes is written under a new name, as are its labels.
        """
        tables = _tables_by_key_column(manifest)
        original = self.store.read_file(manifest.day, file, list(manifest.columns))
        keep_mask = self._forgotten_key_by_row(original) == NO_KEY
        remaining = original if keep_mask.all() else original.filter(keep_mask)
        if not len(remaining):
            return None
        rows = self.suppression.redact_rows(tables, remaining)
        unknown_counts = {}
        for key_column, table in tables.items():
            name = key_column.removesuffix(_KEY_SUFFIX)
            layout = manifest.maps[table].layout
            table_rows = flat_values(rows[name])
            # Where a key has become that of FORGOTTEN_ID, its row becomes the out-of-vocabulary one.
            replaced = flat_values(rows[key_column]) != flat_values(remaining[key_column])
            if replaced.any():
                table_rows = np.where(replaced, layout.unknown_rows(hash_texts(pa.array([FORGOTTEN_ID]))), table_rows)
                rows = rows.set_column(rows.column_names.index(name), name, replace_leaves(rows[name], table_rows))
            unknown_counts[name] = layout.count_unknown(table_rows)
        columns = {
            name: describe_column(record.encoding, rows[name], unknown_counts.get(name))
            for name, record in manifest.columns.items()
        }
        if rows is original:
            return file, columns

        location = self.store.partition(manifest.day) / f"{file.name[:10]}-{run}-{uuid.uuid4().hex[:6]}.parquet"
        new_file = write_partition_file(location, rows.drop_columns(list(file.labels)).combine_chunks(), columns)
        labels = dict(file.labels)
        for name, label_file in file.labels.items():
            if label_file:
                labels[name] = write_labels(self.store, name, manifest.day, new_file, rows.select([ROW_ID, name]), run)
        return new_file.model_copy(update={"labels": labels}), columns

    def _forgotten_key_by_row(self, rows: pa.Table) -> np.ndarray:
        """The key of the forgotten id that each row belongs to, or else NO_KEY."""
        id_keys = np.full(len(rows), NO_KEY)
        for name in self.keys_by_column.keys() & rows.column_names:
            if name.endswith(_KEY_SUFFIX):
                keys = rows[name].fill_null(NO_KEY).to_numpy()
            else:
                keys = hash_ids(Column.of(rows, name).id())
            id_keys = np.where(np.isin(keys, self.keys_by_column[name]), keys, id_keys)
        return id_keys


def _tables_by_key_column(manifest: Manifest) -> dict[str, str]:
    """Returns the ZCH table of each key column, according to the pipeline that the day was built with."""
    return {
        name + _KEY_SUFFIX: manifest.spec["features"][name].get("embedding_name", name)
        for name, record in manifest.columns.items()
        if record.encoding == "zch_row"
    }
