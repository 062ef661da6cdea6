"""A ZCH table's map between daily runs. It goes on with the Spark job's own function, a chunk at a time."""

from collections.abc import Mapping
from datetime import date

import numpy as np

from features.store.manifest import MapRecord
from features.store.zch_maps import MapFiles
from features.zch.counts import KEY_COUNT, merge_counts
from features.zch.policy import DayContext, ZchSpec
from features.zch.update import ID_RECORD, MapState, MapUpdater


class Admission:
    """`so_far` is the tally of the day, which is kept only where admission depends on it."""

    def __init__(self, spec: ZchSpec, zone: str, state: MapState, day: date | None, so_far: np.ndarray) -> None:
        self.spec, self.zone, self.ledger, self.day, self.so_far = spec, zone, MapUpdater(spec, state), day, so_far

    @classmethod
    def of_model(
        cls, spec: ZchSpec, zone: str, owners: np.ndarray, since: int, files: MapFiles, stored: MapRecord | None
    ) -> "Admission":
        """A checkpoint knows only the keys. Their counts and ages are the store's, as far as that still has them."""
        layout, rows, waiting = spec.layout, np.zeros(len(owners), ID_RECORD), [np.empty(0, ID_RECORD)]
        rows["key"], owned = owners, owners >= 0
        rows["count"], rows["weight"], rows["seen"] = owned, owned, owned * (since - 1)
        for part in range(len(stored.layout.parts)) if stored and stored.chain else ():
            assert stored
            state = files.read_state(stored.layout, stored.chain, part)
            known = np.concatenate([state.rows[state.rows["key"] >= 0], state.waiting])
            places = layout.find(owners, known["key"])
            rows[places[places >= 0]] = known[places >= 0]
            waiting += [known[places < 0]] * spec.keeps_waiting
        others = np.concatenate(waiting)
        state = MapState(range(layout.buckets), rows, others[np.argsort(others["key"])])
        return cls(spec, zone, state, None, np.empty(0, KEY_COUNT))

    @classmethod
    def of_saved(cls, spec: ZchSpec, zone: str, saved: Mapping[str, np.ndarray]) -> "Admission":
        state = MapState.empty(spec.layout, range(spec.layout.buckets))
        state.rows[saved["rows"]] = saved["owners"].view(ID_RECORD).ravel()
        state = MapState(state.buckets, state.rows, saved["waiting"].view(ID_RECORD).ravel())
        day = date.fromordinal(int(saved["day"][0])) if len(saved["day"]) else None
        return cls(spec, zone, state, day, saved["so_far"].view(KEY_COUNT).ravel())

    def saved(self) -> dict[str, np.ndarray]:
        rows = np.flatnonzero(self.ledger.owners >= 0)
        records = {"owners": self.ledger.rows[rows], "waiting": self.ledger.waiting, "so_far": self.so_far}
        words = {name: own.view(np.int64).reshape(-1, own.itemsize // 8).copy() for name, own in records.items()}
        return words | {"rows": rows, "day": np.array([self.day.toordinal()] if self.day else [], np.int64)}

    def advance(self, counts: np.ndarray, day: date) -> np.ndarray:
        """Gives the rows whose records have changed."""
        day = max(day, self.day or day)  # a late event counts for the day under way
        begun, self.day = self.day == day, day
        if self.spec.admit_probability < 1 or self.spec.min_mean_multiple:
            self.so_far = merge_counts([self.so_far, counts]) if begun else counts
        mean = float(self.so_far["count"].mean()) if len(self.so_far) else 0
        return self.ledger.advance(counts, DayContext(day, self.zone, mean, self.so_far if begun else None)).rows
