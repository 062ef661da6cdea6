"""Measures how the feature job's memory and time grow with the number of ids, on simulated rows.

    python benchmarks/zch_scale.py memory [--ids 50000000]
    python benchmarks/zch_scale.py time [--rows 1000000 2000000 5000000 10000000] [--repeats 3]

`memory` runs whole commands: a day in which every row has a new id, then a day of a tenth as many rows, half of them
with new ids, once with each way to look rows up. It gives the peak resident memory of the largest process of each kind.
`time` builds one day in a warm local session, with a table of two rows for each id, and half as many ids as rows.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from features.columns.days import Days
from features.config.pipeline import DataPipeline
from features.runtime.console import console
from features.store.store import Store
from spark_jobs.feature_job.job import build_days
from spark_jobs.runtime.session import get_or_open_session

FILE_ROWS = 500_000
FIRST_DAY, SECOND_DAY = "2025-01-01", "2025-01-02"


def write_day(folder: Path, ids: np.ndarray) -> None:
    """Writes an event for each of `ids`, in parquet files of `FILE_ROWS` rows."""
    folder.mkdir(parents=True)
    for start in range(0, len(ids), FILE_ROWS):
        file_ids = ids[start : start + FILE_ROWS]
        pq.write_table(pa.table({"user": file_ids, "clicked": file_ids % 2}), folder / f"{start:012d}.parquet")


def sections(folder: Path, table_rows: int) -> dict[str, Any]:
    """Returns the data sections of a pipeline file that has one ZCH feature."""
    return {
        "name": "bench",
        "store": str(folder / "store"),
        "source": {"path": str(folder / "events/{dt}")},
        "labels": {"click": "clicked"},
        "features": {"user": {"type": "id", "zch": {"size": table_rows}}},
    }


def peak_memory(command: list[str]) -> Counter[str]:
    """Runs a command, and returns the peak resident bytes of its driver, its JVM and its largest Python worker."""
    peaks = Counter[str]()
    with subprocess.Popen(command) as job:
        driver = psutil.Process(job.pid)
        while job.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # a process may end while it is being read
                peaks["driver"] = max(peaks["driver"], _high_water_bytes(driver))
                for process in driver.children(recursive=True):
                    kind = "JVM" if process.name() == "java" else "worker"
                    peaks[kind] = max(peaks[kind], _high_water_bytes(process))
            time.sleep(0.1)
    if job.returncode:
        sys.exit(f"This failed: {' '.join(command)}")
    return peaks


def _high_water_bytes(process: psutil.Process) -> int:
    """The kernel's own record of the peak, which does not miss one between two samples."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measure_memory(folder: Path, id_count: int) -> None:
    """Runs `recmill fg` on the first day and twice on the second, and prints each job's time and peak memory."""
    rng, file = np.random.default_rng(0), folder / "pipeline.yaml"
    write_day(folder / "events" / FIRST_DAY, np.arange(id_count))
    known_ids, new_ids = rng.integers(id_count, size=id_count // 20), id_count + np.arange(id_count // 20)
    write_day(folder / "events" / SECOND_DAY, rng.permutation(np.append(known_ids, new_ids)))
    file.write_text(yaml.safe_dump(sections(folder, id_count * 3 // 2) | {"model": {"type": "deepfm"}}))
    jobs = {
        "first day": ["--date", FIRST_DAY],
        "next day": ["--date", SECOND_DAY],
        "next day, by shuffle": ["--date", SECOND_DAY, "--rebuild", "--set", "job.map_memory=0"],
    }
    for name, arguments in jobs.items():
        began = time.monotonic()
        peaks = peak_memory([sys.executable, "-m", "recmill", "fg", str(file), *arguments])
        *_, newest = Store(str(folder / "store")).manifests().values()
        sizes = ", ".join(f"{kind} {peak / 1e9:.2f} GB" for kind, peak in peaks.items())
        counts = f"{newest.rows:,} rows, {newest.maps['user'].occupied:,} ids"
        print(f"{name}: {counts}, {time.monotonic() - began:.0f} s; {sizes}")


def measure_time(folder: Path, row_counts: list[int], repeats: int) -> None:
    """Builds a day of each size `repeats` times, after one build to warm up, and prints the median times."""
    console.quiet = True
    seconds: dict[int, list[float]] = {rows: [] for rows in row_counts}
    for rows in row_counts:
        write_day(folder / f"{rows}/events" / FIRST_DAY, np.random.default_rng(0).permutation(rows) // 2)
    with get_or_open_session("local[*]") as spark:
        for rows in [row_counts[0], *row_counts * repeats]:
            began = time.monotonic()
            build_days(DataPipeline.parse(sections(folder / str(rows), rows)), Days(), lambda: nullcontext(spark))
            seconds[rows].append(time.monotonic() - began)
            shutil.rmtree(folder / f"{rows}/store")
    medians = {rows: statistics.median(times[-repeats:]) for rows, times in seconds.items()}
    for rows, median in medians.items():
        print(f"{rows:,} rows: {median:.1f} s, {median / medians[row_counts[0]]:.1f} times the first")


def main() -> None:
    """Runs the measurement that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "time"])
    parser.add_argument("--ids", type=int, default=50_000_000)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 2_000_000, 5_000_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "memory":
            measure_memory(Path(scratch), options.ids)
        else:
            measure_time(Path(scratch), options.rows, options.repeats)


if __name__ == "__main__":
    main()
