"""Writes and reads a ZCH table's maps, which are stored as chains: a snapshot, then a link with each day's changes.

A map, `row_keys`, has the key that each table row belongs to (see `features.zch.layout`).
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
"""The stored `row` of an id that is on the waiting list. A record with a count of 0 removes the id from the list."""


def part_digest(row_keys: np.ndarray) -> str:
    """Returns the digest of one part of a map. A MapRecord's `fingerprint` is a digest of its parts' digests."""
    return hashlib.sha256(np.ascontiguousarray(row_keys).data).hexdigest()


class CachedMap(NamedTuple):
    """A whole map, and the chain that it was read from."""

    chain: list[str]
    row_keys: np.ndarray


class MapFiles(ChainFiles):
    """The stored maps of one table. The last map is cached, so that the next day's map needs only its changes read."""

    def __init__(self, root: Location, table: str) -> None:
        super().__init__(root / "zch" / table)
        self.cached: CachedMap | None = None
        """The chain that was read last, and its whole map."""

    def write(self, link_name: str, part: int, state: MapState, changes: MapChanges | None) -> None:
        """Writes one part of a link: the `changes` that led to `state`, or a snapshot of `state` if they are None."""
        changed_rows = changes.row_indices if changes else np.flatnonzero(state.rows["key"] >= 0)
        previous_waiting = changes.previous_waiting if changes else state.waiting[:0]
        records = np.concatenate([state.rows.take(changed_rows), *_waiting_changes(previous_waiting, state.waiting)])
        columns = {"row": np.concatenate([changed_rows, np.full(len(records) - len(changed_rows), WAITING_ROW)])}
        for field in ("key", "count", "seen"):
            columns[field] = np.ascontiguousarray(records[field])
        # `weight` is the count after LFU's decay. Without decay it equals the count, and is not stored.
        if (records["weight"] != records["count"]).any():
            columns["weight"] = np.ascontiguousarray(records["weight"])
        self.write_link(link_name, part, pa.table(columns))

    def read_state(self, layout: Layout, chain: Sequence[str], part: int) -> MapState:
        """Reads one part's whole state, from which the next day can be computed."""
        state = MapState.empty(layout, layout.parts[part])
        waiting = state.waiting
        for link_name in chain:
            link = self.read_link(link_name, part)
            records = np.empty(len(link), ID_RECORD)
            # A link leaves `weight` out where it equals `count`.
            for field in ("key", "count", "seen", "weight"):
                records[field] = link[field if field in link.column_names else "count"].to_numpy()
            rows = link["row"].to_numpy()
            has_row = rows != WAITING_ROW
            state.rows[rows[has_row]] = records[has_row]
            updates = records[~has_row]
            waiting = np.concatenate([waiting[~np.isin(waiting["key"], updates["key"])], updates[updates["count"] > 0]])
        return MapState(state.buckets, state.rows, waiting[np.argsort(waiting["key"])])

    def read_row_keys(self, record: MapRecord) -> np.ndarray:
        """Returns the whole map. It is verified against the record's fingerprint, unless it is the cached map."""
        if self.cached and self.cached.chain == record.chain:
            return self.cached.row_keys
        row_keys = np.empty(record.layout.rows, np.int64)
        for part, part_keys in enumerate(self.iter_parts(record)):
            row_keys[record.layout.part_span(part)] = part_keys
        self.cached = CachedMap(record.chain, row_keys)
        return row_keys

    def advance_cached_unverified(self, record: MapRecord) -> np.ndarray:
        """Returns the whole map. If the previous day's map is cached, the day's link is applied to that very array.

        That result is not verified. A mistake in it shows when `read_row_keys` reads a later day of the chain.
        """
        if not self.cached or self.cached.chain != record.chain[:-1]:
            return self.read_row_keys(record)
        row_keys = self.cached.row_keys
        for part in range(len(record.layout.parts)):
            self._apply_link(record.chain[-1], part, row_keys[record.layout.part_span(part)])
        self.cached = CachedMap(record.chain, row_keys)
        return row_keys

    def iter_parts(self, record: MapRecord) -> Iterator[np.ndarray]:
        """Yields the map a part at a time. After the last part, it raises RecmillError if the fingerprint differs."""
        layout = record.layout
        digests = []
        for part in range(len(layout.parts)):
            cached_part = (self.cached.chain, self.cached.row_keys[layout.part_span(part)]) if self.cached else None
            row_keys = self.read_part(record, part, cached_part)
            digests.append(part_digest(row_keys))
            yield row_keys
        if fingerprint(digests) != record.fingerprint:
            raise RecmillError(f"The map {self.folder / record.chain[-1]} is not the one committed. {REPAIR_HINT}")

    def read_part(self, record: MapRecord, part: int, known: tuple[list[str], np.ndarray] | None) -> np.ndarray:
        """Reads one part of the map, unverified.

        `known` is an earlier chain and its keys of this part. If the record's chain extends it, only new links are
        read.
        """
        known_chain, known_keys = known or ([], None)
        if known_keys is not None and known_chain == record.chain[: len(known_chain)]:
            links = record.chain[len(known_chain) :]
            row_keys = np.array(known_keys)
        else:
            links = record.chain
            row_keys = record.layout.empty(len(record.layout.parts[part]))
        for link_name in links:
            self._apply_link(link_name, part, row_keys)
        return row_keys

    def _apply_link(self, link_name: str, part: int, row_keys: np.ndarray) -> None:
        link = self.read_link(link_name, part, ["row", "key"])
        rows = link["row"].to_numpy()
        has_row = rows != WAITING_ROW
        row_keys[rows[has_row]] = link["key"].to_numpy()[has_row]


def _waiting_changes(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the records that left the waiting list, with a count of 0, and those that are new or changed."""
    removed = before[find_in_sorted(before["key"], after["key"]) < 0]
    removed["count"] = removed["weight"] = 0
    index_before = find_in_sorted(after["key"], before["key"])
    was_waiting = index_before >= 0
    changed = ~was_waiting
    changed[was_waiting] = before[index_before[was_waiting]] != after[was_waiting]
    return removed, after[changed]
