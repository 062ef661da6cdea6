"""Reads from the store the ZCH map, which gives each key its table row, that a day is trained under."""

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
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.config.segments import Segment
from trainer.distributed.shared_memory import PerMachine, call_here
from trainer.embeddings.table import RowMap


class StoredMaps:
    """The store's ZCH maps, in the table shapes that the pipeline asks for.

    With `Ranks.per_machine`, one rank of each machine reads a map, and every rank must ask for the same ones.
    """

    def __init__(
        self,
        features: FeatureSet,
        store: Store,
        manifests: Mapping[date, Manifest],
        per_machine: PerMachine = call_here,
    ) -> None:
        self.features, self.manifests, self._per_machine = features, manifests, per_machine
        self.layouts = {table: spec.layout for table, spec in features.zch_tables().items()}
        self._root = store.root
        self._files = {table: MapFiles(store.root, table) for table in self.layouts}
        newest = manifests[max(manifests)]
        for table in self.layouts.keys() & newest.maps.keys():
            if self.layouts[table].rows < newest.maps[table].layout.rows:
                raise RecmillError(
                    f"features.{table}.zch has changed since {newest.day} was built, to a table too small for its ids. "
                    f"Run recmill fg with --date {newest.day}."
                )

    def table_map(self, day: date, table: str) -> RowMap:
        """Returns a table's map of that day, or of the next day that has one, reshaped if the table has changed."""
        return self._per_machine(lambda: self._read_map(day, table))

    def _read_map(self, day: date, table: str) -> RowMap:
        layout = self.layouts[table]
        records = [manifest.maps.get(table) for later_day, manifest in self.manifests.items() if later_day >= day]
        stored = [record for record in records if record and record.chain]
        if not stored:
            raise RecmillError(f"The store has no map of {table} for {day} or later. Run recmill fg with --rebuild.")
        record = stored[0]
        row_keys = self._files[table].read_row_keys(record)
        if record.layout == layout:
            return RowMap(layout, row_keys, record.fingerprint)
        # If the table has shrunk, keep the keys that are in the first stored map of the new shape.
        first_in_shape = next((later for later in stored if later.layout == layout), None)
        future_row_keys = None
        if first_in_shape and layout.rows < record.layout.rows:
            future_row_keys = MapFiles(self._root, table).read_row_keys(first_in_shape)
        # Checkpoints store the fingerprint, so this text must stay as it is.
        shape = f"Layout(buckets={layout.buckets}, bucket_rows={layout.bucket_rows})"
        digest = fingerprint([record.fingerprint, shape, future_row_keys is None])
        return RowMap(layout, reshape_map(row_keys, layout, future_row_keys), digest)

    def table_maps(self, day: date) -> dict[str, RowMap]:
        """Returns `table_map` for every ZCH table."""
        return {table: self.table_map(day, table) for table in self.layouts}

    def resized_maps(self, record: Checkpoint, day: date) -> dict[str, RowMap]:
        """Returns a day's map of each table whose shape differs from the one in a checkpoint."""
        shared = self.layouts.keys() & record.maps.keys()
        return {
            table: self.table_map(day, table) for table in shared if self.layouts[table] != record.maps[table].layout
        }

    def has_current_rows(self, day: date) -> bool:
        """Returns whether a day's stored table rows are those that `table_maps` would give, without reading a map."""
        records = self.manifests[day].maps
        return not self.features.absent_on(day) and all(
            table in records and records[table].chain and records[table].layout == layout
            for table, layout in self.layouts.items()
        )

    def maps_to_look_up(self, segments: Sequence[Segment], in_use: Mapping[str, RowMap]) -> dict[str, np.ndarray]:
        """Returns the keys by row of each table whose rows must be looked up again for these segments.

        The table rows in a partition are a cache, valid only under the map that the day was built with.
        """
        return {
            table: row_map.owners
            for table, row_map in in_use.items()
            if not all(self._was_built_with(segment.day, table, row_map) for segment in segments)
        }

    def _was_built_with(self, day: date, table: str, row_map: RowMap) -> bool:
        record = self.manifests[day].maps.get(table)
        has_every_feature = set(self.features.absent_on(day)).isdisjoint(self.features.tables[table])
        return record is not None and record.fingerprint == row_map.fingerprint and has_every_feature
