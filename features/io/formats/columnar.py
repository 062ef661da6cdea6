"""Parquet and ORC. Each file keeps its own types, so an id may be an integer one day and text the next."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import orc

from features.io.chunk import FileChunk, flatten_structs, get_column
from features.io.formats.orc import spark_writer_zone
from features.io.listing import FileSplit, InputFile

CHUNK_ROWS = 131_072
_SPARK_NTZ = (b"spark.sql.catalyst.type", b"timestamp_ntz")


class ColumnarFile:
    def __init__(self, file: InputFile, is_orc: bool) -> None:
        self.location, self.is_orc = file.location, is_orc
        with self.location.open() as stream:
            opened = orc.ORCFile(stream) if is_orc else _parquet(stream)
            self._stored = opened.schema if is_orc else opened.schema_arrow
            stored = flatten_structs(self._stored.empty_table())
            naive = [field.name for field in stored.schema if pa.types.is_timestamp(field.type) and not field.type.tz]
            # Spark's timestamps are instants, which Arrow gives as a wall clock's times. These are the clocks' zones.
            if is_orc:
                zone = spark_writer_zone(stream, opened) if naive else None
                self._zones = dict.fromkeys(naive, zone) if zone else {}
            else:
                int96 = {column.path for column in opened.schema if column.physical_type == "INT96"}
                self._zones = dict.fromkeys(int96.intersection(naive), "UTC")
        # In ORC, Spark's wall-clock times are microseconds, which would pass for instants.
        self._wall_clock = {
            field.name for field in stored.schema if is_orc and _SPARK_NTZ in (field.metadata or {}).items()
        }
        self.schema = self._with_spark_times(stored).schema

    def _with_spark_times(self, table: pa.Table) -> pa.Table:
        for name in self._zones.keys() & table.column_names:
            instants = pc.assume_timezone(table[name], self._zones[name], ambiguous="earliest", nonexistent="latest")
            instants = instants.cast(pa.timestamp(instants.type.unit, "UTC"))
            table = table.set_column(table.column_names.index(name), name, instants)
        for name in self._wall_clock.intersection(table.column_names):
            table = table.set_column(table.column_names.index(name), name, table[name].cast(pa.timestamp("us")))
        return table

    def read(self, split: FileSplit, columns: Sequence[str] | None) -> Iterator[FileChunk]:
        columns = self.schema.names if columns is None else columns or self.schema.names[:1]
        related = [(f"{top}.", f"{name}.") for top in self._stored.names for name in columns]
        stored = list(dict.fromkeys(top[:-1] for top, name in related if name.startswith(top) or top.startswith(name)))
        with self.location.open() as stream:
            row, batches = (self._stripes if self.is_orc else self._row_groups)(stream, split, stored)
            for batch in batches:
                table = self._with_spark_times(flatten_structs(pa.Table.from_batches([batch])))
                table = pa.table({name: get_column(table, name) for name in columns})
                yield FileChunk(table, self.location, row + np.arange(len(table)), lambda row: f"row {row + 1:,}")
                row += len(table)

    @staticmethod
    def _row_groups(
        stream: pa.NativeFile, split: FileSplit, columns: list[str]
    ) -> tuple[int, Iterator[pa.RecordBatch]]:
        """Row groups are shared among the splits in proportion to their rows."""
        file = _parquet(stream)
        firsts = np.cumsum([0, *(file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))]).tolist()
        places = [first * split.file.size // max(firsts[-1], 1) for first in firsts[:-1]]
        groups = [group for group, place in enumerate(places) if split.start <= place < split.stop]
        if not groups:
            return 0, iter(())
        return firsts[groups[0]], file.iter_batches(CHUNK_ROWS, groups, columns, use_threads=False)

    @staticmethod
    def _stripes(stream: pa.NativeFile, split: FileSplit, columns: list[str]) -> tuple[int, Iterator[pa.RecordBatch]]:
        file = orc.ORCFile(stream)
        return 0, (file.read_stripe(i, columns) for i in range(file.nstripes if split.start == 0 else 0))


def _parquet(stream: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
