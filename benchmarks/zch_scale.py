"""How the feature job grows with the number of ids, on simulated rows.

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
from spark_jobs.runtime.session import launched_session

FILE_ROWS = 500_000
FIRST, SECOND = "2025-01-01", "2025-01-02"


def write_day(folder: Path, ids: np.ndarray) -> None:
    folder.mkdir(parents=True)
    for start in range(0, len(ids), FILE_ROWS):
        own = ids[start : start + FILE_ROWS]
        pq.write_table(pa.table({"user": own, "clicked": own % 2}), folder / f"{start:012d}.parquet")


def sections(folder: Path, size: int) -> dict[str, Any]:
    return {
        "name": "bench",
        "store": str(folder / "store"),
        "source": {"path": str(folder / "events/{dt}")},
        "labels": {"click": "clicked"},
        "features": {"user": {"type": "id", "zch": {"size": size}}},
    }


def peaks_of(command: list[str]) -> Counter[str]:
    """In bytes, from the kernel's own high-water marks."""
    peaks = Counter[str]()
    with subprocess.Popen(command) as job:
        driver = psutil.Process(job.pid)
        while job.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for process in (driver, *driver.children(recursive=True)):
                    kind = "driver" if process == driver else "JVM" if process.name() == "java" else "worker"
                    peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
                    peaks[kind] = max(peaks[kind], 1024 * int(peak))
            time.sleep(0.1)
    if job.returncode:
        sys.exit(f"This failed: {' '.join(command)}")
    return peaks


def memory(folder: Path, ids: int) -> None:
    rng, file = np.random.default_rng(0), folder / "pipeline.yaml"
    write_day(folder / "events" / FIRST, np.arange(ids))
    write_day(
        folder / "events" / SECOND,
        rng.permutation(np.append(rng.integers(ids, size=ids // 20), ids + np.arange(ids // 20))),
    )
    file.write_text(yaml.safe_dump(sections(folder, ids * 3 // 2) | {"model": {"type": "deepfm"}}))
    for name, options in {
        "first day": ["--date", FIRST],
        "next day": ["--date", SECOND],
        "next day, by shuffle": ["--date", SECOND, "--rebuild", "--set", "job.map_memory=0"],
    }.items():
        began = time.monotonic()
        peaks = peaks_of([sys.executable, "-m", "recmill", "fg", str(file), *options])
        *_, newest = Store(str(folder / "store")).manifests().values()
        sizes = ", ".join(f"{kind} {peak / 1e9:.2f} GB" for kind, peak in peaks.items())
        built = f"{newest.rows:,} rows, {newest.maps['user'].occupied:,} ids"
        print(f"{name}: {built}, {time.monotonic() - began:.0f} s; {sizes}")


def timing(folder: Path, counts: list[int], repeats: int) -> None:
    console.quiet, seconds = True, {rows: list[float]() for rows in counts}
    for rows in counts:
        write_day(folder / f"{rows}/events" / FIRST, np.random.default_rng(0).permutation(rows) // 2)
    with launched_session("local[*]") as spark:
        for rows in [counts[0], *counts * repeats]:
            began = time.monotonic()
            build_days(DataPipeline.parse(sections(folder / str(rows), rows)), Days(), lambda: nullcontext(spark))
            seconds[rows].append(time.monotonic() - began)
            shutil.rmtree(folder / f"{rows}/store")
    medians = {rows: statistics.median(times[-repeats:]) for rows, times in seconds.items()}
    for rows, median in medians.items():
        print(f"{rows:,} rows: {median:.1f} s, {median / medians[counts[0]]:.1f} times the first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "time"])
    parser.add_argument("--ids", type=int, default=50_000_000)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 2_000_000, 5_000_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "memory":
            memory(Path(scratch), options.ids)
        else:
            timing(Path(scratch), options.rows, options.repeats)


if __name__ == "__main__":
    main()
