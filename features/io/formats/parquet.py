"""The parquet input format."""

from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from features.io.formats.columnar import ColumnarFormat, StoredSchema, zoneless_timestamp_columns
from features.io.splits import FileSplit, InputFile

CHUNK_ROWS = 131_072


class ParquetFormat(ColumnarFormat):
    """A parquet file. Tasks share it by its row groups."""

    name = "parquet"
    suffixes = (".parquet",)
    magic = (b"PAR1",)
    in_lake_tables = True
    splittable = True

    @classmethod
    def recognizes(cls, file: InputFile, head: bytes) -> bool:
        """Accepts the suffix too, so that a damaged parquet file is reported as damaged and is not read as text."""
        return head.startswith(cls.magic) or file.name.endswith(cls.suffixes)

    def read_schema(self, stream: pa.NativeFile) -> StoredSchema:
        file = _open(stream)
        # Spark writes instants as INT96, in UTC.
        int96 = {column.path for column in file.schema if column.physical_type == "INT96"}
        instants = int96.intersection(zoneless_timestamp_columns(file.schema_arrow)) if int96 else ()
        return StoredSchema(file.schema_arrow, instant_zones=dict.fromkeys(instants, "UTC"))

    def read_batches(
        self, stream: pa.NativeFile, split: FileSplit, columns: list[str]
    ) -> tuple[int, Iterator[pa.RecordBatch]]:
        """A row group belongs to the split in which it would begin if all rows took equally many bytes."""
        file = _open(stream)
        group_rows = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        *first_rows, total_rows = accumulate(group_rows, initial=0)
        offsets = [first_row * split.file.size // max(total_rows, 1) for first_row in first_rows]
        groups = [group for group, offset in enumerate(offsets) if split.start <= offset < split.stop]
        if not groups:
            return 0, iter(())
        return first_rows[groups[0]], file.iter_batches(CHUNK_ROWS, groups, columns, use_threads=False)


def _open(stream: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
