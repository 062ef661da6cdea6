"""Measures the memory, disk and speed of `recmill train` on tables of 10 billion values, kept in sparse files.

    python -m benchmarks.hybrid large

The ids are simulated, and hashed all over the tables.
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from rich.filesize import decimal
from safetensors.numpy import load_file

from benchmarks.common.markdown import table_header, table_row
from features.columns.days import Days
from recmill.api import commands

TABLES, TABLE_ROWS, DIM = 8, 9_765_625, 128
IDS_PER_TABLE = 100_000
ROWS_BY_DAY = {"2025-03-01": 1_000_000, "2025-03-02": 50_000}


def _write_project(folder: Path) -> Path:
    """Writes the events, whose label depends on every id, and returns the pipeline file that reads them."""
    rng, names = np.random.default_rng(0), [f"c{number}" for number in range(TABLES)]
    effects = rng.normal(0, 1, (TABLES, IDS_PER_TABLE))
    for day, rows in ROWS_BY_DAY.items():
        ids = rng.integers(IDS_PER_TABLE, size=(TABLES, rows))
        label = np.take_along_axis(effects, ids, 1).sum(0) > rng.logistic(size=rows)
        (folder / day).mkdir()
        pq.write_table(pa.table([*ids, label], names=[*names, "y"]), folder / day / "0.parquet")
    sections = {
        "name": "large",
        "source": {"path": "{dt}"},
        "labels": {"click": "y"},
        "features": {name: {"type": "id", "hash_bucket_size": TABLE_ROWS} for name in names},
        "model": {"type": "dlrm", "embedding_dim": DIM},
        "train": {"table_files": "tables", "batch_size": 4096, "embedding_l2": 0},
    }
    file = folder / "pipeline.yaml"
    file.write_text(json.dumps(sections))
    return file


def _folder_size(folder: Path) -> str:
    return decimal(sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()))


def measure_large_tables(folder: Path) -> list[str]:
    """Builds and trains in the empty `folder`, and returns the lines of a Markdown table."""
    file = _write_project(folder)
    commands.fg(commands.load_pipeline(file), Days())
    began, peak_resident, peak_anonymous = time.monotonic(), 0, 0
    job = psutil.Popen([sys.executable, "-m", "recmill", "train", file, "--json"], stdout=subprocess.PIPE)
    while job.poll() is None:
        with suppress(psutil.Error):
            memory = job.memory_info()
            peak_resident = max(peak_resident, memory.rss)
            peak_anonymous = max(peak_anonymous, memory.rss - memory.shared)
        time.sleep(0.1)
    if job.returncode:
        sys.exit(job.returncode)
    result, seconds = json.load(job.stdout), time.monotonic() - began

    pieces = folder.glob("store/checkpoints/large/*/table-*.safetensors")
    touched = [len(load_file(piece)["rows"]) for piece in pieces]
    parameters = TABLES * TABLE_ROWS * DIM
    checkpoint_size, model_size = _folder_size(folder / "store/checkpoints"), _folder_size(folder / "mlartifacts")
    figures = {
        "Parameters": f"{parameters:,}, or {decimal(parameters * 8)} with Adagrad's sums",
        "Rows touched": f"{sum(touched):,}, in {np.count_nonzero(touched)} of the tables' {len(touched)} pieces",
        "Disk that the tables' files take": decimal(result["usage"]["table_disk_bytes"]),
        "Checkpoint; registered model": f"{checkpoint_size}; {model_size}",
        "Peak resident memory": f"{decimal(peak_resident)}, and {decimal(peak_anonymous)} without pages of files",
        "Speed": f"{result['usage']['rows_per_second']:,.0f} rows/s; {seconds:.0f} s for the whole command",
        "Holdout AUC": f"{result['metrics']['auc']:.3f}",
    }
    return [table_header("", ""), *(table_row(name, value) for name, value in figures.items())]
