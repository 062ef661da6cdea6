"""Draws seeded rows that are shaped like Criteo's, and keeps them and their built stores in the work folder."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.speed.workload import (
    HOLDOUT_DAY,
    LIST_COLUMNS,
    MAX_LIST_LENGTH,
    NUMBER_COLUMNS,
    TRAIN_DAY,
    VOCABULARY_SIZES,
    pipeline_sections,
)

FILE_ROWS = 250_000
HOLDOUT_ROWS = 100_000
EventFormat = Literal["parquet", "csv", "ragged"]
"""`ragged` is parquet in which `LIST_COLUMNS` hold lists."""


@cache
def _true_model() -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Returns each id's text, its effect on the log odds, and its factor in a product with the next column's id."""
    rng, count = np.random.default_rng(0), max(VOCABULARY_SIZES.values())
    id_texts = pa.array([f"{value:08x}" for value in rng.choice(2**32, count, replace=False)])
    size = count + len(VOCABULARY_SIZES)  # column n reads them shifted by n, so that the columns differ
    return id_texts, rng.normal(0, 0.2, size), rng.normal(0, 0.4, size)


def simulate_rows(seed: int, size: int, ragged: bool = False) -> pa.Table:
    """Returns `size` rows of a label, 13 counts and 26 Zipf-distributed text ids."""
    rng = np.random.default_rng([1, seed])
    id_texts, effects, factors = _true_model()
    numbers = {name: rng.geometric(0.01, size) for name in NUMBER_COLUMNS}
    ids = [rng.zipf(1.2, size) % count for count in VOCABULARY_SIZES.values()]
    logits = sum(effects[ids[n] + n] for n in range(len(ids))) + 0.2 * np.log(numbers["i0"] / numbers["i1"])
    logits += sum(factors[ids[n] + n] * factors[ids[n + 1] + n + 1] for n in range(len(ids) - 1))
    texts = {name: id_texts.take(column) for name, column in zip(VOCABULARY_SIZES, ids, strict=True)}
    if ragged:
        for name in LIST_COLUMNS:
            offsets = np.append(0, rng.integers(MAX_LIST_LENGTH + 1, size=size).cumsum())
            values = id_texts.take(rng.zipf(1.2, offsets[-1]) % VOCABULARY_SIZES[name])
            texts[name] = pa.ListArray.from_arrays(offsets, values)
    return pa.table({"label": (logits - 1 > rng.logistic(size=size)).astype(np.int64)} | numbers | texts)


class WorkFolder:
    """A cache on disk of what the benchmarks read. Each entry is a subfolder, which is made on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def events(self, rows: int, event_format: EventFormat = "parquet") -> Path:
        """Returns a folder of raw events: `rows` of them on `TRAIN_DAY`, and up to `HOLDOUT_ROWS` on `HOLDOUT_DAY`."""

        def make(folder: Path) -> None:
            files = [(HOLDOUT_DAY, min(HOLDOUT_ROWS, rows))]
            files += [(TRAIN_DAY, min(FILE_ROWS, rows - start)) for start in range(0, rows, FILE_ROWS)]
            for seed, (day, size) in enumerate(files):
                (folder / day).mkdir(exist_ok=True)
                table = simulate_rows(seed, size, ragged=event_format == "ragged")
                if event_format == "csv":
                    csv.write_csv(table, folder / day / f"{seed:03d}.csv", csv.WriteOptions(quoting_style="none"))
                else:
                    pq.write_table(table, folder / day / f"{seed:03d}.parquet")

        return self.make_once(f"events-{event_format}-{rows}", make)

    def events_over_days(self, rows: int, days: int) -> Path:
        """Returns a folder in which the events of `TRAIN_DAY` are divided evenly among `days` days."""

        def make(folder: Path) -> None:
            files = iter(sorted((self.events(rows) / TRAIN_DAY).iterdir()))
            unwritten = simulate_rows(0, 0)
            for number, size in enumerate(np.diff(np.linspace(0, rows, days + 1).astype(int))):
                while len(unwritten) < size:
                    unwritten = pa.concat_tables([unwritten, pq.read_table(next(files), partitioning=None)])
                day_folder = folder / str(date.fromisoformat(TRAIN_DAY) + timedelta(number))
                day_folder.mkdir()
                pq.write_table(unwritten[:size], day_folder / "0.parquet")
                unwritten = unwritten[size:]

        return self.make_once(f"days-{days}-{rows}", make)

    def built_pipeline(self, rows: int, zch: bool, event_format: EventFormat = "parquet") -> Path:
        """Returns a pipeline file whose two days are built, in the store beside it."""

        def make(folder: Path) -> None:
            sections = pipeline_sections(self.events(rows, event_format), Path("store"), {} if zch else None)
            (folder / "pipeline.yaml").write_text(json.dumps(sections))
            subprocess.run([sys.executable, "-m", "recmill", "fg", folder / "pipeline.yaml"], check=True)

        return self.make_once(f"built-{'zch' if zch else 'hashed'}-{event_format}-{rows}", make) / "pipeline.yaml"

    def make_once(self, name: str, make: Callable[[Path], object]) -> Path:
        """Returns the subfolder `name`, which `make` fills if it is missing. An interrupted one does not count."""
        folder, unfinished = self.path / name, self.path / f"_{name}"
        if not folder.exists():
            print(f"Making {folder}.", file=sys.stderr)
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            make(unfinished)
            unfinished.rename(folder)
        return folder
