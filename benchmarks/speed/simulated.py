"""Seeded Criteo-shaped rows, and stores of them. Each is made once, in the work folder."""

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

from benchmarks.speed.columns import DAY, IDS, LISTS, LONGEST, NEXT_DAY, NUMBERS, sections

FILE_ROWS, HELD_OUT = 250_000, 100_000
Form = Literal["parquet", "csv", "ragged"]


@cache
def _world() -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Each id's text, its own effect on the log odds, and its factor in products with the next column's."""
    rng, count = np.random.default_rng(0), max(IDS.values())
    words = pa.array([f"{value:08x}" for value in rng.choice(2**32, count, replace=False)])
    return words, rng.normal(0, 0.2, count + len(IDS)), rng.normal(0, 0.4, count + len(IDS))


def rows_of(seed: int, size: int, ragged: bool = False) -> pa.Table:
    rng, (words, effects, factors) = np.random.default_rng([1, seed]), _world()
    numbers = {name: rng.geometric(0.01, size) for name in NUMBERS}
    ids = [rng.zipf(1.2, size) % count for count in IDS.values()]
    odds = sum(effects[own + n] for n, own in enumerate(ids)) + 0.2 * np.log(numbers["i0"] / numbers["i1"])
    odds += sum(factors[ids[n] + n] * factors[ids[n + 1] + n + 1] for n in range(len(ids) - 1))
    texts = {name: words.take(own) for name, own in zip(IDS, ids, strict=True)}
    for name in LISTS if ragged else ():
        offsets = np.append(0, rng.integers(LONGEST + 1, size=size).cumsum())
        texts[name] = pa.ListArray.from_arrays(offsets, words.take(rng.zipf(1.2, offsets[-1]) % IDS[name]))
    return pa.table({"label": (odds - 1 > rng.logistic(size=size)).astype(np.int64)} | numbers | texts)


class Simulated:
    def __init__(self, work: Path) -> None:
        self.work = work

    def events(self, rows: int, form: Form = "parquet") -> Path:
        """A folder for `DAY` with that many rows, and one for the next day, which is held out."""

        def make(folder: Path) -> None:
            sizes = [min(FILE_ROWS, rows - start) for start in range(0, rows, FILE_ROWS)]
            for seed, size in enumerate([min(HELD_OUT, rows), *sizes]):
                (day := folder / (DAY if seed else NEXT_DAY)).mkdir(exist_ok=True)
                write, suffix = (csv.write_csv, "csv") if form == "csv" else (pq.write_table, "parquet")
                options = [csv.WriteOptions(quoting_style="none")] * (form == "csv")
                write(rows_of(seed, size, form == "ragged"), day / f"{seed:03d}.{suffix}", *options)

        return self.once(f"events-{form}-{rows}", make)

    def spread(self, rows: int, days: int) -> Path:
        """The rows of `DAY`, dealt out over that many days."""

        def make(folder: Path) -> None:
            files, held = iter(sorted((self.events(rows) / DAY).iterdir())), rows_of(0, 0)
            for number, size in enumerate(np.diff(np.linspace(0, rows, days + 1).astype(int))):
                while len(held) < size:
                    held = pa.concat_tables([held, pq.read_table(next(files), partitioning=None)])
                (day := folder / str(date.fromisoformat(DAY) + timedelta(number))).mkdir()
                pq.write_table(held[:size], day / "0.parquet")
                held = held[size:]

        return self.once(f"days-{days}-{rows}", make)

    def built(self, rows: int, zch: bool, form: Form = "parquet") -> Path:
        """A pipeline file whose days are in the store beside it."""

        def make(folder: Path) -> None:
            content = sections(self.events(rows, form), Path("store"), {} if zch else None)
            (folder / "pipeline.yaml").write_text(json.dumps(content))
            subprocess.run([sys.executable, "-m", "recmill", "fg", folder / "pipeline.yaml"], check=True)

        return self.once(f"built-{'zch' if zch else 'hashed'}-{form}-{rows}", make) / "pipeline.yaml"

    def once(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (folder := self.work / name).exists():
            print(f"Making {folder}.", file=sys.stderr)
            shutil.rmtree(draft := self.work / f"_{name}", ignore_errors=True)
            draft.mkdir(parents=True)
            make(draft)
            draft.rename(folder)
        return folder
