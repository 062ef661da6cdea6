"""Deletes rows from a parquet file, by replacing it under the same name."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from features.io.locations import Location
from features.runtime.errors import RecmillError


def drop_rows(file: Location, select: Callable[[pa.Table], np.ndarray], dry_run: bool) -> int:
    """Deletes the rows that `select` marks, and returns their count. `select` maps the file's table to a mask."""
    try:
        rows = pq.ParquetFile(pa.BufferReader(file.retrying(file.read))).read()
    except (OSError, pa.ArrowException) as error:
        raise RecmillError(f"Cannot read {file}: {error}. Restore it, or remove it.") from None
    to_drop = select(rows)
    if to_drop.any() and not dry_run:
        content = pa.BufferOutputStream()
        pq.write_table(rows.filter(~to_drop), content, write_page_checksum=True)
        file.replace(content.getvalue())
    return int(to_drop.sum())
