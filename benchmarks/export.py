"""What each precision costs in AUC and saves in bytes, and how much memory an export takes.

python benchmarks/export.py precisions PIPELINE ...     # each has been trained
python benchmarks/export.py memory [--rows 30000000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

PRECISIONS = ("fp32", "fp16", "int8", "int4", "int2")


def recmill(*arguments: object) -> tuple[dict[str, Any], float, float]:
    """Its result, its seconds and its peak resident gigabytes."""
    began, command = time.monotonic(), [sys.executable, "-m", "recmill", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read() if process.stdout else b""
        return json.loads(printed), time.monotonic() - began, os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e9


def table_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("artifacts/export/table-*"))


def precisions(pipelines: list[Path]) -> None:
    print("| Model | Precision | Tables | AUC | Change | Largest change of a score |\n|---|---|---|---|---|---|")
    for pipeline in pipelines:
        for precision in PRECISIONS:
            with tempfile.TemporaryDirectory() as scratch:
                own = recmill("export", pipeline, "--precision", precision, "--output", scratch)[0]["export"]
                figures = f"{own['auc']:.4f} | {own['auc_change']:+.4f} | {own['max_score_change']:.2g}"
                print(
                    f"| {pipeline.parent.name} | {precision} | {table_bytes(Path(scratch)) / 1e6:.2f} MB | {figures} |"
                )


def memory(rows: int) -> None:
    print("| Table's rows | Precision | Its files | Time | Peak memory |\n|---|---|---|---|---|")
    for size in (1000, rows // 3, rows):
        with tempfile.TemporaryDirectory() as scratch:
            folder, rng = Path(scratch), np.random.default_rng(0)
            for day in ("2025-03-01", "2025-03-02"):
                events = {"user": rng.integers(10**5, size=10**5), "clicked": rng.random(10**5) < 0.2}
                pq.write_table(pa.table(events), folder / f"{day}.parquet")
            pipeline = {
                "name": "large",
                "source": {"path": "{dt}.parquet"},
                "labels": {"click": "clicked"},
                "features": {"user": {"type": "id", "zch": {"size": size}}},
                "model": {"type": "dlrm"},
                "train": {"batch_size": 4096, "sparse_optimizer": {"type": "sgd"}},
            }
            (file := folder / "pipeline.yaml").write_text(json.dumps(pipeline))
            recmill("run", file)
            for precision in ("fp32", "int8"):
                _, seconds, peak = recmill("export", file, "--precision", precision, "--output", folder / precision)
                files = table_bytes(folder / precision) / 1e9
                print(f"| {size:,} | {precision} | {files:.2f} GB | {seconds:.0f} s | {peak:.2f} GB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["precisions", "memory"])
    parser.add_argument("pipelines", nargs="*", type=Path)
    parser.add_argument("--rows", type=int, default=30_000_000)
    arguments = parser.parse_args()
    precisions(arguments.pipelines) if arguments.what == "precisions" else memory(arguments.rows)


if __name__ == "__main__":
    main()
