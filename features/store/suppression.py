"""The keys of ids that have been forgotten, which bind all later work on a store. docs/store.md has the format."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.hashing import hash_ids, hash_texts
from features.columns.ragged import Ragged, replace_leaves
from features.config.feature_set import FeatureSet
from features.config.pipeline import DataPipeline
from features.config.source import SampleSpec
from features.io.locations import Location, last_file_number
from features.runtime.console import warn
from features.runtime.errors import RecmillError
from features.store.chains import ChainFiles

FORGOTTEN_ID = "(forgotten)"
"""Takes the place of such an id in the rows of others, as when it is an item's author."""
NO_KEYS = np.empty(0, np.int64)
SuppressionScope = tuple[str, str]
"""`id` and a feature; `column` and that feature's column; `table` and a ZCH table; or `past` and a feature."""
_WORDS = (r'[^,;\t|:=\r\n"\'{}\[\]]+', r'[^\s,;|:="\'{}\[\]]+', r"[^\s,;|\"]+", r'(?<=")[^"]+(?=")', r"[^,\t;]+")


@dataclass(frozen=True)
class SuppressionList:
    """A key counts only within its scope: user 7 and item 7 have the same."""

    number: int = 0
    """Of the newest request."""
    keys: Mapping[SuppressionScope, np.ndarray] = field(default_factory=dict)
    finished: bool = True

    @classmethod
    def read(cls, root: Location) -> "SuppressionList":
        """Requests are numbered without gaps, so one that a listing leaves out is still read."""
        files, found = ChainFiles(root / "suppressed"), cls()
        for number in range(1, _newest_request(root) + 1):
            if not (file := _request_file(root, number)).can_open():
                raise RecmillError(f"{file} is missing, so forgotten ids could come back. Restore it from a copy.")
            rows = files.read_link(f"{number:06d}", 0).group_by(["scope", "name"]).aggregate([("key", "list")])
            keys = {(row["scope"], row["name"]): np.array(row["key_list"], np.int64) for row in rows.to_pylist()}
            found = cls(number, found.with_keys(keys).keys)
        return replace(found, finished=not found.number or _done_file(root, found.number).can_open())

    def with_keys(self, more: Mapping[SuppressionScope, np.ndarray]) -> "SuppressionList":
        keys = {scope: np.union1d(self.of(*scope), own) for scope, own in more.items()}
        return SuppressionList(self.number, {**self.keys, **keys}, self.finished)

    def added(self, root: Location, more: Mapping[SuppressionScope, np.ndarray]) -> "SuppressionList":
        """Stores the keys that are new, as the next request."""
        new = {scope: own for scope, keys in more.items() if len(own := np.setdiff1d(keys, self.of(*scope)))}
        if not new:
            return self
        rows = [pa.table({"scope": [s] * len(own), "name": [n] * len(own), "key": own}) for (s, n), own in new.items()]
        (files := ChainFiles(root / "suppressed")).folder.make_folder()
        name, request = f"{self.number + 1:06d}", pa.concat_tables(rows)
        files.write_link(name, 0, request)  # which leaves a file of that name as it is
        if not files.read_link(name, 0).equals(request):
            raise RecmillError(f"{files.folder} has a request {name} that this job had not seen. Run it again.")
        return SuppressionList(self.number + 1, self.with_keys(new).keys, False)

    def finish(self, root: Location) -> None:
        _done_file(root, self.number).write(b"")

    def warn_if_unfinished(self) -> None:
        if not self.finished:
            warn("a recmill forget has not finished. Run it again: until then, the store may still have those ids.")

    def of(self, scope: str, name: str) -> np.ndarray:
        return self.keys.get((scope, name), NO_KEYS)

    def columns(self, pipeline: DataPipeline) -> dict[str, np.ndarray]:
        """The raw columns by which rows are dropped. A feature or its column may have been renamed, but not both."""
        found = {name: keys for name in pipeline.column_users() if len(keys := self.of("column", name))}
        for name, feature in pipeline.features.items():
            if len(keys := self.of("id", name)) and feature.type == "id" and not pipeline.dependencies(name):
                found[feature.input[0]] = np.union1d(found.get(feature.input[0], NO_KEYS), keys)
        return found

    def in_rows(self, tables: Mapping[str, str], rows: pa.Table) -> pa.Table:
        """Stored rows with another key in the place of these. `tables` has the table of each column of keys."""
        for column, table in tables.items():
            if len(keys := self.of("table", table)) and column in rows.column_names:
                own = Ragged.leaves(rows[column]).values.to_numpy()
                if (hit := np.isin(own, keys)).any():
                    others = replace_leaves(rows[column], np.where(hit, hash_texts(pa.array([FORGOTTEN_ID]))[0], own))
                    rows = rows.set_column(rows.column_names.index(column), column, others)
        return rows

    def in_events(self, table: str, events: pa.Table) -> pa.Table:
        """The same for the events of a history, which keeps ids as text."""
        if len(keys := self.of("table", table)) and "value" in events.column_names:
            texts = Ragged.leaves(events["value"]).values
            if texts.type == pa.string() and (hit := np.isin(hash_texts(texts), keys)).any():
                others = replace_leaves(events["value"], pc.if_else(hit, FORGOTTEN_ID, texts))
                return events.set_column(events.column_names.index("value"), "value", others.cast(events["value"].type))
        return events

    def in_state(self, name: str, table: str, events: pa.Table) -> pa.Table:
        """A point-in-time feature's events, without those of the forgotten keys."""
        return self.in_events(table, events.filter(~np.isin(events["key"].to_numpy(), self.of("past", name))))

    def in_rejects(self, rejects: pa.Table) -> np.ndarray:
        return self.mentions(rejects["record"].to_pylist())

    def mentions(self, records: Sequence[str]) -> np.ndarray:
        """Which texts have one of the ids as a field or a word. For records that could not be read as rows."""
        found, keys = np.zeros(len(records), bool), list(self._ids())
        if keys:
            words = [[own.strip() for form in _WORDS for own in re.findall(form, text)] for text in records]
            cells = Ragged.of(pa.array(words, pa.list_(pa.string())))
            found[cells.parents[np.isin(hash_texts(cells.values), np.concatenate(keys))]] = True
        return found

    def _ids(self) -> Iterable[np.ndarray]:
        return (keys for (scope, _), keys in self.keys.items() if scope == "id")


def rows_to_keep(rows: pa.Table, forgotten: Mapping[str, np.ndarray], sample: SampleSpec | None) -> np.ndarray:
    """Which raw rows have none of those keys in their columns, and are in any sample by a column that they have."""
    kept = np.ones(len(rows), bool)
    for column, keys in forgotten.items():
        kept &= ~np.isin(hash_ids(Column.of(rows, column).id()), keys)
    if sample and sample.by in rows.column_names:
        keys = hash_ids(Column.of(rows, str(sample.by)).id())
        kept &= (keys >= 0) & (keys <= sample.last_key)
    return kept


def zch_key_columns(features: FeatureSet) -> dict[str, str]:
    return {own.column(name): features.table_of(name) for name, own in features.stored.items() if own.zch}


def last_finished_request(root: Location) -> int:
    """The number of the newest that the store has been cleaned of."""
    numbers = range(_newest_request(root), 0, -1)
    return next((number for number in numbers if _done_file(root, number).can_open()), 0)


def _newest_request(root: Location) -> int:
    """0 if there is none."""
    names = (info.base_name for info in (root / "suppressed").all_children())
    listed = (int(name[:6]) for name in names if re.fullmatch(r"\d{6}(-00000\.parquet|\.done)", name))
    return last_file_number(listed, lambda number: _request_file(root, number))


def _request_file(root: Location, number: int) -> Location:
    return root / "suppressed" / f"{number:06d}-00000.parquet"


def _done_file(root: Location, number: int) -> Location:
    return root / "suppressed" / f"{number:06d}.done"
