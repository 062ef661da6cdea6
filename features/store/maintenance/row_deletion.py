"""Takes rows out of a parquet file where it lies."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from features.io.locations import Location
from features.runtime.errors import RecmillError


def drop_rows(file: Location, marks: Callable[[pa.Table], np.ndarray], dry_run: bool) -> int:
    """Gives how many `marks` chose."""
    try:
        rows = pq.ParquetFile(pa.BufferReader(file.retrying(file.read))).read()
    except (OSError, pa.ArrowException) as error:
        raise RecmillError(f"Cannot read {file}: {error}. Restore it, or remove it.") from None
    if (chosen := marks(rows)).any() and not dry_run:
        pq.write_table(rows.filter(~chosen), content := pa.BufferOutputStream(), write_page_checksum=True)
        file.replace(content.getvalue())
    return int(chosen.sum())
