"""Measures the AUC of ZCH and of plain hashing at the same table size, on simulated ids that come and go.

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
from spark_jobs.runtime.session import get_or_open_session

DAYS = 20
EVENTS_PER_DAY = 20_000
NEW_ITEMS_PER_DAY = 1_000
HALF_LIFE_DAYS = 2
ZCH_POLICIES: dict[str, dict[str, Any]] = {
    "lru": {},
    "lru, min_count 3": {"min_count": 3},
    "lfu": {"evict": "lfu"},
    "distance_lfu": {"evict": "distance_lfu"},
}


def simulate(folder: Path, seed: int) -> tuple[int, float | None]:
    """Writes the events, and returns the number of distinct items and the best possible AUC on the last day.

    That is the AUC of knowing the true appeal of every item that occurred before that day.
    """
    rng = np.random.default_rng(seed)
    first_day = np.arange(DAYS).repeat(NEW_ITEMS_PER_DAY)
    item_count = len(first_day)
    appeal, popularity = rng.normal(size=item_count), rng.lognormal(0, 1.5, item_count)
    has_occurred = np.zeros(item_count, bool)
    for day in range(DAYS):
        weights = popularity * 0.5 ** ((day - first_day) / HALF_LIFE_DAYS) * (first_day <= day)
        items = rng.choice(item_count, EVENTS_PER_DAY, p=weights / weights.sum())
        clicked = rng.random(EVENTS_PER_DAY) < 1 / (1 + np.exp(1 - appeal[items]))
        best_auc = auc(clicked, np.where(has_occurred[items], appeal[items], 0))
        has_occurred[items] = True
        events = pa.table({"item": items, "slot": rng.integers(10, size=EVENTS_PER_DAY), "clicked": clicked})
        day_folder = folder / "events" / str(date(2025, 1, 1) + timedelta(day))
        day_folder.mkdir(parents=True)
        pq.write_table(events, day_folder / "0.parquet")
    return int(has_occurred.sum()), best_auc


def holdout_auc(folder: Path, encoding: dict[str, Any], seed: int) -> float:
    """Builds a new store with this encoding of the item, trains on it, and returns the last day's AUC."""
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
    pipeline = commands.load_pipeline(folder / f"{name}.yaml")
    commands.fg(pipeline, Days())
    return float(commands.train(pipeline, Days())["metrics"]["auc"])


def main() -> None:
    """Prints the mean AUC, and each seed's, for each table size and encoding."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 4096, 32768])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    console.quiet = True
    environment.silence_libraries()

    with tempfile.TemporaryDirectory() as scratch, get_or_open_session("local[*]"):
        folders = [Path(scratch, str(seed)) for seed in range(options.seeds)]
        for seed, folder in enumerate(folders):
            item_count, best_auc = simulate(folder, seed)
            print(f"seed {seed}: {item_count:,} ids, and a best AUC of {best_auc:.4f}")
        for size in options.sizes:
            encodings: dict[str, dict[str, Any]] = {"hash": {"hash_bucket_size": size}}
            encodings |= {name: {"zch": {"size": size} | policy} for name, policy in ZCH_POLICIES.items()}
            for name, encoding in encodings.items():
                aucs = [holdout_auc(folder, encoding, seed) for seed, folder in enumerate(folders)]
                by_seed = ", ".join(f"{seed_auc:.4f}" for seed_auc in aucs)
                print(f"{size:,} rows, {name}: {statistics.mean(aucs):.4f} ({by_seed})", flush=True)


if __name__ == "__main__":
    main()
