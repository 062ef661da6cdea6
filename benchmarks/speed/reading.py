"""The contenders of the `reading` stage. Each makes one pass over the model's columns of a built day.

recmill and petastorm are imported inside the functions, as stock petastorm needs a pyarrow that is too old for recmill.
"""

import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.speed.workload import (
    BATCH_SIZE,
    HOLDOUT_DAY,
    ID_COLUMNS,
    LIST_COLUMNS,
    MAX_LIST_LENGTH,
    NUMBER_COLUMNS,
    TRAIN_DAY,
)

COLUMNS = ["click", "__row_id", *NUMBER_COLUMNS, *ID_COLUMNS]
SHUFFLE_ROWS = 100_000
"""The size of petastorm's shuffling buffer. recmill mixes ten times as many."""


def partition_files(pipeline: Path, day: str = TRAIN_DAY) -> list[Path]:
    """Returns the parquet files of a day, in the store beside the pipeline file."""
    return sorted((pipeline.parent / "store" / "features" / f"dt={day}").glob("part-*.parquet"))


def read_row_groups(_: Path, pipeline: Path) -> dict[str, float]:
    """Reads each row group with all of Arrow's threads. It neither shuffles nor makes batches."""
    files = [pq.ParquetFile(file) for file in partition_files(pipeline)]
    return {"rows": sum(len(file.read_row_group(n, COLUMNS)) for file in files for n in range(file.num_row_groups))}


def recmill(_: Path, pipeline: Path) -> dict[str, float]:
    """Reads shuffled batches through `recmill.read`."""
    from recmill import read

    return {"rows": sum(len(batch.labels) for batch in read(pipeline, TRAIN_DAY, TRAIN_DAY, shuffle=True))}


def recmill_by_keys(_: Path, pipeline: Path) -> dict[str, float]:
    """Reads both days shuffled together, so every key is looked up again in the second day's ZCH maps.

    The time is scaled to the first day's rows.
    """
    from recmill import read

    began = time.perf_counter()
    rows = sum(len(batch.labels) for batch in read(pipeline, TRAIN_DAY, HOLDOUT_DAY, shuffle=True))
    seconds = time.perf_counter() - began
    return {"seconds": seconds * sum(pq.read_metadata(file).num_rows for file in partition_files(pipeline)) / rows}


def stock_petastorm(_: Path, folder: Path) -> dict[str, float]:
    """Reads shuffled batches from `copy_for_petastorm`'s folder, with unpatched petastorm on an old pyarrow."""
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader

    with BatchedDataLoader(
        make_batch_reader(folder.as_uri(), workers_count=2), BATCH_SIZE, None, SHUFFLE_ROWS
    ) as batches:
        return {"rows": sum(len(batch["click"]) for batch in batches)}


def copy_for_petastorm(pipeline: Path, folder: Path) -> None:
    """Copies a day with the same rows and row groups. Stock petastorm refuses ragged lists, so those are padded."""
    for file in partition_files(pipeline):
        table = pq.read_table(file, columns=COLUMNS, partitioning=None)
        table = table.rename_columns([name.strip("_") for name in COLUMNS])  # they become a named tuple's fields
        for name in LIST_COLUMNS:
            if pa.types.is_list(table[name].type):
                table = table.set_column(table.column_names.index(name), name, _padded(table[name].combine_chunks()))
        pq.write_table(table, folder / file.name, pq.ParquetFile(file).metadata.row_group(0).num_rows)


def _padded(lists: pa.ListArray) -> pa.ListArray:
    values = np.zeros((len(lists), MAX_LIST_LENGTH), lists.type.value_type.to_pandas_dtype())
    values[np.arange(MAX_LIST_LENGTH) < lists.value_lengths().to_numpy()[:, None]] = lists.flatten().to_numpy()
    return pa.ListArray.from_arrays(np.arange(len(lists) + 1) * MAX_LIST_LENGTH, values.ravel())
