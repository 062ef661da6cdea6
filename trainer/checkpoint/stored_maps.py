"""The map that each day is trained under."""

from collections.abc import Mapping, Sequence
from datetime import date

import numpy as np

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.manifest import Manifest
from features.store.store import Store
from features.store.zch_maps import MapFiles
from features.zch.update import reshape_map
from trainer.checkpoint.records import Checkpoint
from trainer.config.segments import Segment
from trainer.embeddings.table import RowMap


class StoredMaps:
    def __init__(self, features: FeatureSet, store: Store, manifests: Mapping[date, Manifest]) -> None:
        self.features, self.root, self.manifests = features, store.root, manifests
        self.layouts = {name: spec.layout for name, spec in features.zch_tables().items()}
        self.files = {name: MapFiles(store.root, name) for name in self.layouts}
        newest = manifests[max(manifests)]
        for name in self.layouts.keys() & newest.maps.keys():
            if self.layouts[name].rows < newest.maps[name].layout.rows:
                raise RecmillError(
                    f"features.{name}.zch has changed since {newest.day} was built, to a table too small for its ids. "
                    f"Run recmill fg with --date {newest.day}."
                )

    def of(self, day: date, name: str) -> RowMap:
        """The day's own map, or the next that there is. One of another shape gives its keys to the table's."""
        records = (manifest.maps.get(name) for each, manifest in self.manifests.items() if each >= day)
        later, layout = (each for each in records if each and each.chain), self.layouts[name]
        if (record := next(later, None)) is None:
            raise RecmillError(f"The store has no map of {name} for {day} or later. Run recmill fg with --rebuild.")
        owners = self.files[name].owners(record)
        if record.layout == layout:
            return RowMap(layout, owners, record.fingerprint)
        shaped = next((each for each in later if each.layout == layout), None)
        coming = MapFiles(self.root, name).owners(shaped) if shaped and layout.rows < record.layout.rows else None
        # Checkpoints store the fingerprint, so this text must stay as it is.
        shape = f"Layout(buckets={layout.buckets}, bucket_rows={layout.bucket_rows})"
        return RowMap(
            layout, reshape_map(owners, layout, coming), fingerprint([record.fingerprint, shape, coming is None])
        )

    def rows_hold(self, day: date, name: str, used: RowMap) -> bool:
        """Whether the rows that a day's partition has for a table are those of this map."""
        record, absent = self.manifests[day].maps.get(name), self.features.absent_on(day)
        return bool(record and record.fingerprint == used.fingerprint and not {*absent} & {*self.features.tables[name]})

    def as_built(self, day: date) -> bool:
        """Whether a day's stored rows are those that `all_of` would give, which is told without reading a map."""
        records = self.manifests[day].maps
        return not self.features.absent_on(day) and all(
            name in records and records[name].chain and records[name].layout == own
            for name, own in self.layouts.items()
        )

    def all_of(self, day: date) -> dict[str, RowMap]:
        return {name: self.of(day, name) for name in self.layouts}

    def to_look_up(self, segments: Sequence[Segment], used: Mapping[str, RowMap]) -> dict[str, np.ndarray]:
        """A stored row is a cache, good only under the map of its own day."""
        return {
            name: own.owners
            for name, own in used.items()
            if not all(self.rows_hold(s.day, name, own) for s in segments)
        }

    def resized(self, record: Checkpoint, day: date) -> dict[str, RowMap]:
        """A day's map of each table that has another shape than in a checkpoint."""
        changed = [
            name for name in self.layouts.keys() & record.maps.keys() if self.layouts[name] != record.maps[name].layout
        ]
        return {name: self.of(day, name) for name in changed}
