"""Writes and reads the chains of a ZCH table: an occasional snapshot of its state, and each day's changes."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.chains import REPAIR_HINT, ChainFiles
from features.store.manifest import MapRecord
from features.zch.counts import find_in_sorted
from features.zch.layout import Layout
from features.zch.update import ID_RECORD, MapChanges, MapState

WAITING_ROW = -1
"""The `row` of an id that is on the waiting list. With a count of 0, the id leaves the list."""


def part_digest(owners: np.ndarray) -> str:
    """Returns the digest of one part of a map. A MapRecord's `fingerprint` is made from those of its parts."""
    return hashlib.sha256(np.ascontiguousarray(owners).data).hexdigest()


class MapFiles(ChainFiles):
    """The stored maps of one table. It caches the last map, so that reading the next day's reads only its changes."""

    def __init__(self, root: Location, table: str) -> None:
        super().__init__(root / "zch" / table)
        self.cached: tuple[list[str], np.ndarray] | None = None
        """The chain that was read last, and its whole map."""

    def write(self, name: str, part: int, state: MapState, changes: MapChanges | None) -> None:
        """Writes one part of a link: the `changes` that led to `state`, or without them a snapshot."""
        changed_rows = changes.rows if changes else np.flatnonzero(state.rows["key"] >= 0)
        previous_waiting = changes.previous_waiting if changes else state.waiting[:0]
        records = np.concatenate([state.rows.take(changed_rows), *_waiting_changes(previous_waiting, state.waiting)])
        columns = {"row": np.concatenate([changed_rows, np.full(len(records) - len(changed_rows), WAITING_ROW)])}
        for field in ("key", "count", "seen"):
            columns[field] = np.ascontiguousarray(records[field])
        if (records["weight"] != records["count"]).any():
            columns["weight"] = np.ascontiguousarray(records["weight"])
        self.write_link(name, part, pa.table(columns))

    def read_state(self, layout: Layout, chain: Sequence[str], part: int) -> MapState:
        """Reads one part's whole state, from which the next day can be computed."""
        state = MapState.empty(layout, layout.parts[part])
        waiting = state.waiting
        for name in chain:
            link = self.read_link(name, part)
            records = np.empty(len(link), ID_RECORD)
            for field in ("key", "count", "seen", "weight"):
                records[field] = link[field if field in link.column_names else "count"].to_numpy()
            rows = link["row"].to_numpy()
            has_row = rows != WAITING_ROW
            state.rows[rows[has_row]] = records[has_row]
            updates = records[~has_row]
            waiting = np.concatenate([waiting[~np.isin(waiting["key"], updates["key"])], updates[updates["count"] > 0]])
        return MapState(state.buckets, state.rows, waiting[np.argsort(waiting["key"])])

    def owners(self, record: MapRecord) -> np.ndarray:
        """Returns the whole map, checked against the record's fingerprint."""
        if not self.cached or self.cached[0] != record.chain:
            owners = np.empty(record.layout.rows, np.int64)
            for part, part_owners in enumerate(self.parts(record)):
                owners[record.layout.part_span(part)] = part_owners
            self.cached = record.chain, owners
        return self.cached[1]

    def owners_in_place(self, record: MapRecord) -> np.ndarray:
        """As `owners`, but it overwrites the array of the day before, and leaves the check to a later `owners`."""
        if not self.cached or self.cached[0] != record.chain[:-1]:
            return self.owners(record)
        _, owners = self.cached
        for part in range(len(record.layout.parts)):
            self._apply_link(record.chain[-1], part, owners[record.layout.part_span(part)])
        self.cached = record.chain, owners
        return owners

    def parts(self, record: MapRecord) -> Iterator[np.ndarray]:
        """Yields the map a part at a time. After the last, it raises RecmillError if the fingerprint differs."""
        layout = record.layout
        digests = []
        for part in range(len(layout.parts)):
            cached_part = (self.cached[0], self.cached[1][layout.part_span(part)]) if self.cached else None
            owners = self.part_owners(record, part, cached_part)
            digests.append(part_digest(owners))
            yield owners
        if fingerprint(digests) != record.fingerprint:
            raise RecmillError(f"The map {self.folder / record.chain[-1]} is not the one committed. {REPAIR_HINT}")

    def part_owners(self, record: MapRecord, part: int, known: tuple[list[str], np.ndarray] | None) -> np.ndarray:
        """Returns one part of the map. `known` is another chain and its map of this part, which may save reading."""
        if known and known[0] == record.chain[: len(known[0])]:
            links = record.chain[len(known[0]) :]
            owners = np.array(known[1])
        else:
            links = record.chain
            owners = record.layout.empty(len(record.layout.parts[part]))
        for name in links:
            self._apply_link(name, part, owners)
        return owners

    def _apply_link(self, name: str, part: int, owners: np.ndarray) -> None:
        rows, keys = (column.to_numpy() for column in self.read_link(name, part, ["row", "key"]).columns)
        owners[rows[rows != WAITING_ROW]] = keys[rows != WAITING_ROW]


def _waiting_changes(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the records that left the waiting list, with a count of 0, and those that are new or changed."""
    removed = before[find_in_sorted(before["key"], after["key"]) < 0]
    removed["count"] = removed["weight"] = 0
    index_before = find_in_sorted(after["key"], before["key"])
    was_waiting = index_before >= 0
    changed = ~was_waiting
    changed[was_waiting] = before[index_before[was_waiting]] != after[was_waiting]
    return removed, after[changed]
