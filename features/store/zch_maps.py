"""ZCH state in the store: an occasional snapshot, and each day's changes."""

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
"""In place of a row, for an id that has none yet. A count of 0 takes it off the waiting list."""


def part_digest(owners: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(owners).data).hexdigest()


class MapFiles(ChainFiles):
    """The stored maps of one table. Asked for day after day, it reads only each day's changes."""

    def __init__(self, root: Location, table: str) -> None:
        super().__init__(root / "zch" / table)
        self.last: tuple[list[str], np.ndarray] | None = None

    def write(self, name: str, part: int, after: MapState, changes: MapChanges | None) -> None:
        """Stores a day's changes, or without them a snapshot."""
        changed = changes.rows if changes else np.flatnonzero(after.rows["key"] >= 0)
        before = changes.previous_waiting if changes else after.waiting[:0]
        left = before[find_in_sorted(before["key"], after.waiting["key"]) < 0]
        left["count"] = left["weight"] = 0
        waited = find_in_sorted(after.waiting["key"], before["key"])
        moved = waited < 0
        moved[~moved] = before[waited[~moved]] != after.waiting[~moved]
        records = np.concatenate([after.rows.take(changed), left, after.waiting[moved]])
        rows = np.concatenate([changed, np.full(len(records) - len(changed), WAITING_ROW)])
        fields = ["key", "count", "seen", *(["weight"] if (records["weight"] != records["count"]).any() else [])]
        self.write_link(name, part, pa.table({"row": rows} | {f: np.ascontiguousarray(records[f]) for f in fields}))

    def state(self, layout: Layout, chain: Sequence[str], part: int) -> MapState:
        state = MapState.empty(layout, layout.parts[part])
        waiting = state.waiting
        for name in chain:
            link = self.read_link(name, part)
            rows, records = link["row"].to_numpy(), np.empty(len(link), ID_RECORD)
            for field in ("key", "count", "seen", "weight"):
                records[field] = link[field if field in link.column_names else "count"].to_numpy()
            state.rows[rows[rows != WAITING_ROW]] = records[rows != WAITING_ROW]
            news = records[rows == WAITING_ROW]
            waiting = np.concatenate([waiting[~np.isin(waiting["key"], news["key"])], news[news["count"] > 0]])
        return MapState(state.buckets, state.rows, waiting[np.argsort(waiting["key"])])

    def owners(self, record: MapRecord) -> np.ndarray:
        """The whole map."""
        if not self.last or self.last[0] != record.chain:
            owners = np.empty(record.layout.rows, np.int64)
            for part, own in enumerate(self.parts(record)):
                owners[record.layout.part_span(part)] = own
            self.last = record.chain, owners
        return self.last[1]

    def parts(self, record: MapRecord) -> Iterator[np.ndarray]:
        """The map, a part at a time. Ends with an error unless they are the committed ones."""
        layout, digests = record.layout, []
        for part in range(len(layout.parts)):
            own = self.part_owners(record, part, self.last and (self.last[0], self.last[1][layout.part_span(part)]))
            digests.append(part_digest(own))
            yield own
        if fingerprint(digests) != record.fingerprint:
            raise RecmillError(f"The map {self.folder / record.chain[-1]} is not the one committed. {REPAIR_HINT}")

    def part_owners(self, record: MapRecord, part: int, known: tuple[list[str], np.ndarray] | None) -> np.ndarray:
        """One part of the map. `known` is that part under some other chain, which may save reading."""
        if known and known[0] == record.chain[: len(known[0])]:
            applied, owners = len(known[0]), np.array(known[1])
        else:
            applied, owners = 0, record.layout.empty(len(record.layout.parts[part]))
        for name in record.chain[applied:]:
            self._apply(name, part, owners)
        return owners

    def followed(self, record: MapRecord) -> np.ndarray:
        """As `owners`, but it changes the array of the day before, and leaves the check to a later day's `owners`."""
        if not self.last or self.last[0] != record.chain[:-1]:
            return self.owners(record)
        for part in range(len(record.layout.parts)):
            self._apply(record.chain[-1], part, self.last[1][record.layout.part_span(part)])
        self.last = record.chain, self.last[1]
        return self.last[1]

    def _apply(self, name: str, part: int, owners: np.ndarray) -> None:
        rows, keys = (column.to_numpy() for column in self.read_link(name, part, ["row", "key"]).columns)
        owners[rows[rows != WAITING_ROW]] = keys[rows != WAITING_ROW]
