"""Admits ids to a ZCH table and evicts others, chunk by chunk, with the updater that the Spark job uses for a day."""

from collections.abc import Mapping
from datetime import date

import numpy as np

from features.store.manifest import MapRecord
from features.store.zch_maps import MapFiles
from features.zch.counts import KEY_COUNT, merge_counts
from features.zch.policy import DayContext, ZchSpec
from features.zch.update import ID_RECORD, MapState, MapUpdater


class ZchAdmission:
    """The map of one ZCH table, as the stream updates it.

    `day_counts` has the KEY_COUNTs of the current `day` so far. It stays empty unless the admission rule needs them.
    """

    def __init__(
        self, spec: ZchSpec, zone: str, state: MapState, day: date | None = None, day_counts: np.ndarray | None = None
    ) -> None:
        self.spec, self.zone, self.day = spec, zone, day
        self.day_counts = np.empty(0, KEY_COUNT) if day_counts is None else day_counts
        self.updater = MapUpdater(spec, state)

    @classmethod
    def from_daily_model(
        cls, spec: ZchSpec, zone: str, row_keys: np.ndarray, data_end: int, files: MapFiles, stored: MapRecord | None
    ) -> "ZchAdmission":
        """Starts from the daily model's map, of which a checkpoint has only the `row_keys`.

        Counts and ages come from the `stored` map. An id that it lacks counts as seen once, just before `data_end`.
        """
        rows = np.zeros(len(row_keys), ID_RECORD)
        rows["key"] = row_keys
        for field, value in (("count", 1), ("weight", 1), ("seen", data_end - 1)):
            rows[field][row_keys >= 0] = value
        waiting_parts = [np.empty(0, ID_RECORD)]
        if stored and stored.chain:
            for part in range(len(stored.layout.parts)):
                state = files.read_state(stored.layout, stored.chain, part)
                records = np.concatenate([state.rows[state.rows["key"] >= 0], state.waiting])
                row_of_record = spec.layout.find(row_keys, records["key"])
                has_row = row_of_record >= 0
                rows[row_of_record[has_row]] = records[has_row]
                if spec.keeps_waiting:
                    waiting_parts.append(records[~has_row])
        waiting = np.concatenate(waiting_parts)
        return cls(spec, zone, MapState(range(spec.layout.buckets), rows, waiting[np.argsort(waiting["key"])]))

    @classmethod
    def from_arrays(cls, spec: ZchSpec, zone: str, arrays: Mapping[str, np.ndarray]) -> "ZchAdmission":
        """Restores what `to_arrays` returned."""
        state = MapState.empty(spec.layout, range(spec.layout.buckets))
        state.rows[arrays["rows"]] = arrays["owners"].view(ID_RECORD).ravel()
        state = MapState(state.buckets, state.rows, arrays["waiting"].view(ID_RECORD).ravel())
        day = date.fromordinal(int(arrays["day"][0])) if len(arrays["day"]) else None
        return cls(spec, zone, state, day, arrays["so_far"].view(KEY_COUNT).ravel())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns a copy of the state for a checkpoint. Records become rows of int64, which safetensors can store."""
        rows = np.flatnonzero(self.updater.row_keys >= 0)
        records = {"owners": self.updater.rows[rows], "waiting": self.updater.waiting, "so_far": self.day_counts}
        arrays = {name: array.view(np.int64).reshape(-1, array.itemsize // 8).copy() for name, array in records.items()}
        return arrays | {"rows": rows, "day": np.array([self.day.toordinal()] if self.day else [], np.int64)}

    def advance(self, counts: np.ndarray, day: date) -> np.ndarray:
        """Updates the map with a chunk's KEY_COUNTs, and returns the rows whose records have changed."""
        day = max(day, self.day or day)  # a late event counts for the current day
        is_same_day, self.day = self.day == day, day
        if self.spec.admit_probability < 1 or self.spec.min_mean_multiple:
            self.day_counts = merge_counts([self.day_counts, counts]) if is_same_day else counts
        mean_count = float(self.day_counts["count"].mean()) if len(self.day_counts) else 0
        context = DayContext(day, self.zone, mean_count, self.day_counts if is_same_day else None)
        return self.updater.advance(counts, context).row_indices
