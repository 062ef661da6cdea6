"""AUC of ZCH and of plain hashing at the same table size, on simulated ids that come and go.

    python benchmarks/churn.py [--sizes 1024 4096 32768] [--seeds 3]

Each of 20 days has 20,000 events and 1,000 new items. An item's popularity is log-normal and fades by half every two
days. A click's logit is the item's own appeal, which is standard normal, less 1. The model is the default DeepFM over
the item and one of ten equally likely slots, trained in one pass on 19 days and scored on the last.
"""

import argparse
import statistics
import tempfile
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from features.columns.days import Days
from features.quality.auc import auc
from features.runtime.console import console
from recmill import environment
from recmill.api import commands
from spark_jobs.runtime.session import launched_session

DAYS, ROWS, BIRTHS, HALF_LIFE = 20, 20_000, 1_000, 2
POLICIES: dict[str, dict[str, Any]] = {
    "lru": {},
    "lru, min_count 3": {"min_count": 3},
    "lfu": {"evict": "lfu"},
    "distance_lfu": {"evict": "distance_lfu"},
}


def simulate(folder: Path, seed: int) -> tuple[int, float | None]:
    """Gives the number of ids, and the AUC of knowing the appeal of every item that occurred before the last day."""
    rng, born = np.random.default_rng(seed), np.arange(DAYS).repeat(BIRTHS)
    appeal, popularity, known = rng.normal(size=len(born)), rng.lognormal(0, 1.5, len(born)), np.zeros(len(born), bool)
    for day in range(DAYS):
        weights = popularity * 0.5 ** ((day - born) / HALF_LIFE) * (born <= day)
        items = rng.choice(len(born), ROWS, p=weights / weights.sum())
        clicked = rng.random(ROWS) < 1 / (1 + np.exp(1 - appeal[items]))
        best = auc(clicked, np.where(known[items], appeal[items], 0))
        known[items] = True
        path = folder / "events" / str(date(2025, 1, 1) + timedelta(day))
        path.mkdir(parents=True)
        pq.write_table(
            pa.table({"item": items, "slot": rng.integers(10, size=ROWS), "clicked": clicked}), path / "0.parquet"
        )
    return int(known.sum()), best


def score(folder: Path, encoding: dict[str, Any], seed: int) -> float:
    name = f"model{len(list(folder.glob('*.yaml')))}"
    sections = {
        "name": name,
        "store": name,
        "source": {"path": "events/{dt}"},
        "labels": {"click": "clicked"},
        "features": {"item": {"type": "id"} | encoding, "slot": {"type": "id", "num_buckets": 10}},
        "model": {"type": "deepfm"},
        "train": {"seed": seed},
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(sections))
    pipeline = commands.load(folder / f"{name}.yaml")
    commands.fg(pipeline, Days())
    return float(commands.train(pipeline, Days())["metrics"]["auc"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 4096, 32768])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    console.quiet = True
    environment.silence_libraries()

    with tempfile.TemporaryDirectory() as scratch, launched_session("local[*]"):
        folders = [Path(scratch, str(seed)) for seed in range(options.seeds)]
        for seed, folder in enumerate(folders):
            print("seed {}: {:,} ids, and a best AUC of {:.4f}".format(seed, *simulate(folder, seed)))
        for size in options.sizes:
            ways: dict[str, dict[str, Any]] = {"hash": {"hash_bucket_size": size}}
            for name, encoding in (
                ways | {name: {"zch": {"size": size} | own} for name, own in POLICIES.items()}
            ).items():
                found = [score(folder, encoding, seed) for seed, folder in enumerate(folders)]
                each = ", ".join(f"{own:.4f}" for own in found)
                print(f"{size:,} rows, {name}: {statistics.mean(found):.4f} ({each})", flush=True)


if __name__ == "__main__":
    main()
