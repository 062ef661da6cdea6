"""Finds the rows of forgotten ids in a day's files, and writes those files again without them."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa

from features.columns.hashing import NO_KEY, hash_ids, hash_texts
from features.columns.ragged import Ragged, replace_leaves
from features.columns.values import Column
from features.store.manifest import ROW_ID, ColumnRecord, DataFile, Manifest
from features.store.store import Store
from features.store.suppression import FORGOTTEN_ID, SuppressionList
from spark_jobs.stages.column_statistics import describe_values
from spark_jobs.stages.delayed_labels import write_labels
from spark_jobs.stages.partition_writer import write_file


@dataclass(frozen=True)
class Found:
    """In one file."""

    day: date
    row_ids: np.ndarray
    ids: np.ndarray
    """The keys of the ids that have rows here."""
    keys: dict[str, np.ndarray]
    """Those of the `gathered` columns, in those rows."""
    elsewhere: bool
    """Whether other rows name one of the ids."""


@dataclass(frozen=True)
class PartitionCleaner:
    store: Store
    suppression: SuppressionList
    finders: Mapping[str, np.ndarray]
    """The keys to look for in each stored column: one of keys, or a kept one of ids."""
    gathered: list[str]

    def find(self, manifest: Manifest, file: DataFile) -> Found:
        tables = _tables(manifest)
        listed = [column for column, table in tables.items() if len(self.suppression.of("table", table))]
        wanted = dict.fromkeys([ROW_ID, *self.finders, *self.gathered, *listed])
        rows = self.store.read_file(manifest.day, file, [name for name in wanted if name in manifest.columns])
        theirs = (ids := self._whose(rows)) != NO_KEY
        own, others = rows.filter(theirs), rows.filter(~theirs)
        keys = {n: np.unique(Ragged.leaves(own[n]).values.to_numpy()) for n in self.gathered if n in own.column_names}
        elsewhere = self.suppression.in_rows(tables, others) is not others
        return Found(manifest.day, own[ROW_ID].to_numpy(), np.unique(ids[theirs]), keys, elsewhere)

    def rewrite(self, manifest: Manifest, file: DataFile, run: str) -> tuple[DataFile, dict[str, ColumnRecord]] | None:
        """The file as it is to be, with its statistics. None if it has no rows left."""
        before, tables = self.store.read_file(manifest.day, file, list(manifest.columns)), _tables(manifest)
        kept = before if (own := self._whose(before) == NO_KEY).all() else before.filter(own)
        rows, unknown = self.suppression.in_rows(tables, kept), {}
        if not len(rows):
            return None
        for column, table in tables.items():
            name, layout = column.removesuffix("__key"), manifest.maps[table].layout
            keys, places = (Ragged.leaves(rows[own]).values.to_numpy() for own in (column, name))
            if (nobody := keys != Ragged.leaves(kept[column]).values.to_numpy()).any():
                places = np.where(nobody, layout.unknown_rows(hash_texts(pa.array([FORGOTTEN_ID]))), places)
                rows = rows.set_column(rows.column_names.index(name), name, replace_leaves(rows[name], places))
            unknown[name] = layout.count_unknown(places)
        columns = {n: describe_values(own.encoding, rows[n], unknown.get(n)) for n, own in manifest.columns.items()}
        if rows is before:
            return file, columns
        location = self.store.partition(manifest.day) / f"{file.name[:10]}-{run}-{uuid.uuid4().hex[:6]}.parquet"
        new = write_file(location, rows.drop_columns(list(file.labels)).combine_chunks(), columns)
        labels = {
            name: stored and write_labels(self.store, name, manifest.day, new, rows.select([ROW_ID, name]), run)
            for name, stored in file.labels.items()
        }
        return new.model_copy(update={"labels": labels}), columns

    def _whose(self, rows: pa.Table) -> np.ndarray:
        """The key of each row's forgotten id, if it has one."""
        found = np.full(len(rows), NO_KEY)
        for name in self.finders.keys() & rows.column_names:
            stored = name.endswith("__key")
            keys = rows[name].fill_null(NO_KEY).to_numpy() if stored else hash_ids(Column.of(rows, name).id())
            found = np.where(np.isin(keys, self.finders[name]), keys, found)
        return found


def _tables(manifest: Manifest) -> dict[str, str]:
    """Of each column of keys, as the day was built."""
    names = (name for name, own in manifest.columns.items() if own.encoding == "zch_row")
    return {f"{name}__key": manifest.spec["features"][name].get("embedding_name", name) for name in names}
