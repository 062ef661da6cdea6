"""`recmill train` on tables of 10 billion values, with simulated ids that are hashed all over them."""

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

from features.columns.days import Days
from recmill.api import commands

TABLES, DIM, HEIGHT, IDS = 8, 128, 9_765_625, 100_000
DAYS = {"2025-03-01": 1_000_000, "2025-03-02": 50_000}


def _pipeline(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 1, (TABLES, IDS))
    for day, rows in DAYS.items():
        ids = rng.integers(IDS, size=(TABLES, rows))
        label = np.take_along_axis(effects, ids, 1).sum(0) > rng.logistic(size=rows)
        (folder / day).mkdir()
        pq.write_table(pa.table({f"c{n}": own for n, own in enumerate(ids)} | {"y": label}), folder / day / "0.parquet")
    content = {
        "name": "large",
        "source": {"path": "{dt}"},
        "labels": {"click": "y"},
        "features": {f"c{n}": {"type": "id", "hash_bucket_size": HEIGHT} for n in range(TABLES)},
        "model": {"type": "dlrm", "embedding_dim": DIM},
        "train": {"table_files": "tables", "batch_size": 4096, "embedding_l2": 0},
    }
    (file := folder / "pipeline.yaml").write_text(json.dumps(content))
    return file


def measure(folder: Path) -> list[str]:
    commands.fg(commands.load(file := _pipeline(folder)), Days())
    begun, resident, own = time.monotonic(), 0, 0
    job = psutil.Popen([sys.executable, "-m", "recmill", "train", file, "--json"], stdout=subprocess.PIPE)
    while job.poll() is None:
        with suppress(psutil.Error):
            memory = job.memory_info()
            resident, own = max(resident, memory.rss), max(own, memory.rss - memory.shared)
        time.sleep(0.1)
    if job.returncode:
        sys.exit(job.returncode)
    result, seconds = json.load(job.stdout), time.monotonic() - begun
    counts = [len(load_file(path)["rows"]) for path in folder.glob("store/checkpoints/large/*/table-*.safetensors")]

    def size(name: str) -> str:
        return decimal(sum(path.stat().st_size for path in (folder / name).rglob("*") if path.is_file()))

    figures = {
        "Parameters": f"{TABLES * HEIGHT * DIM:,}, or {decimal(TABLES * HEIGHT * DIM * 8)} with Adagrad's sums",
        "Rows touched": f"{sum(counts):,}, in {np.count_nonzero(counts)} of the tables' {len(counts)} pieces",
        "Disk that the tables' files take": decimal(result["usage"]["table_disk_bytes"]),
        "Checkpoint; registered model": f"{size('store/checkpoints')}; {size('mlartifacts')}",
        "Peak resident memory": f"{decimal(resident)}, and {decimal(own)} without pages of files",
        "Speed": f"{result['usage']['rows_per_second']:,.0f} rows/s; {seconds:.0f} s for the whole command",
        "Holdout AUC": f"{result['metrics']['auc']:.3f}",
    }
    return ["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in figures.items())]
