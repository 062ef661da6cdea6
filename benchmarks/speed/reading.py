"""One pass over a day's parquet, four ways. All read the columns that a model needs, and count the rows."""

import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.speed.columns import BATCH, DAY, IDS, LISTS, LONGEST, NEXT_DAY, NUMBERS

COLUMNS = ["click", "__row_id", *NUMBERS, *IDS]
SHUFFLE_ROWS = 100_000
"""petastorm's buffer. recmill mixes ten times as many."""


def files_of(pipeline: Path, day: str = DAY) -> list[Path]:
    return sorted((pipeline.parent / "store" / "features" / f"dt={day}").glob("part-*.parquet"))


def bare(_: Path, pipeline: Path) -> dict[str, float]:
    """With all of Arrow's threads. It neither shuffles nor makes batches."""
    files = [pq.ParquetFile(file) for file in files_of(pipeline)]
    return {"rows": sum(len(file.read_row_group(n, COLUMNS)) for file in files for n in range(file.num_row_groups))}


def recmill(_: Path, pipeline: Path) -> dict[str, float]:
    from recmill import read

    return {"rows": sum(len(batch.labels) for batch in read(pipeline, DAY, DAY, shuffle=True))}


def recmill_by_keys(_: Path, pipeline: Path) -> dict[str, float]:
    """Shuffled with the next day, so under that day's maps. The time is scaled to the first day's rows."""
    from recmill import read

    began = time.perf_counter()
    rows = sum(len(batch.labels) for batch in read(pipeline, DAY, NEXT_DAY, shuffle=True))
    seconds = time.perf_counter() - began
    return {"seconds": seconds * sum(pq.read_metadata(file).num_rows for file in files_of(pipeline)) / rows}


def stock_petastorm(_: Path, copy: Path) -> dict[str, float]:
    """Unpatched, on the last pyarrow that it imports on."""
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader

    with BatchedDataLoader(make_batch_reader(copy.as_uri(), workers_count=2), BATCH, None, SHUFFLE_ROWS) as batches:
        return {"rows": sum(len(batch["click"]) for batch in batches)}


def copy_for_petastorm(pipeline: Path, folder: Path) -> None:
    """The same rows and row groups. Stock petastorm refuses ragged lists, so those are padded."""
    for file in files_of(pipeline):
        table = pq.read_table(file, columns=COLUMNS, partitioning=None)
        table = table.rename_columns([name.strip("_") for name in COLUMNS])  # they become a named tuple's fields
        for name in (name for name in LISTS if pa.types.is_list(table[name].type)):
            cells = table[name].combine_chunks()
            padded = np.zeros((len(cells), LONGEST), cells.type.value_type.to_pandas_dtype())
            padded[np.arange(LONGEST) < cells.value_lengths().to_numpy()[:, None]] = cells.flatten().to_numpy()
            lists = pa.ListArray.from_arrays(np.arange(len(cells) + 1) * LONGEST, padded.ravel())
            table = table.set_column(table.column_names.index(name), name, lists)
        pq.write_table(table, folder / file.name, pq.ParquetFile(file).metadata.row_group(0).num_rows)
