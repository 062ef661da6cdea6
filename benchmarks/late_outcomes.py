"""How well a model's conversion rate is calibrated when purchases come days late, on simulated logs.

    python -m benchmarks.late_outcomes [--seeds 8] [--set KEY=VALUE]

Beside it is the usual shortcut: each day is learnt with the purchases that are known by its end, and the rest as none.
A model with hindsight, which has every purchase at once, shows how much of the error is the noise of training.
"""

import argparse
import tempfile
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import recmill
from features.columns.days import Days, day_span
from features.columns.times import SECOND
from recmill import environment
from recmill.api import commands

FIRST, DAY, WINDOW_DAYS, USERS, ITEMS = date(2025, 3, 1), 86_400, 3, 300, 60
PIPELINE: dict[str, Any] = {
    "name": "late",
    "source": {"path": "views/{dt}.parquet", "time": "ts"},
    "labels": {"click": "clicked", "hasty": "bought_today"},
    "outcomes": {"buy": {"path": "orders/{dt}.parquet", "time": "ts", "key": "view", "window": f"{WINDOW_DAYS}d"}},
    "features": {"user": {"type": "id", "zch": {"size": 1024}}, "item": {"type": "id", "zch": {"size": 256}}},
    "model": {"type": "mmoe", "tasks": ["click", "buy"]},
    "train": {"batch_size": 1024},
    "tracking": {"report": False},
}


def simulate(folder: Path, days: int, rows: int, seed: int) -> tuple[pa.Table, np.ndarray]:
    """Writes the logs. Gives more views, and the true chance that each leads to a purchase within the window."""
    rng, start = np.random.default_rng(seed), day_span(FIRST, "UTC")[0] // SECOND
    eagerness, appeal, count = rng.normal(0, 0.6, USERS), rng.normal(0, 0.6, ITEMS), (days + 1) * rows
    user, item = rng.integers(USERS, size=count), rng.integers(ITEMS, size=count)
    clicks, buys = (1 / (1 + np.exp(-own)) for own in (eagerness[user] + appeal[item], appeal[item] - 0.3))
    day, clicked = np.arange(count) // rows, rng.random(count) < clicks
    times = start + day * DAY + rng.integers(DAY, size=count)
    bought, paid = clicked & (rng.random(count) < buys), times + rng.integers(WINDOW_DAYS * DAY, size=count)
    paid_on, view = (paid - start) // DAY, np.arange(count)
    views = pa.table({"ts": times, "view": view, "user": user, "item": item, "clicked": clicked})
    views = views.append_column("bought_today", pa.array(bought & (paid_on == day)))
    views = views.append_column("bought", pa.array(bought))
    orders = pa.table({"ts": paid, "view": view})
    for name in ("views", "orders"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(days):
        name = f"{FIRST + timedelta(number)}.parquet"
        pq.write_table(views.filter(day == number), folder / "views" / name)
        pq.write_table(orders.filter(bought & (paid_on == number)), folder / "orders" / name)
    return views.filter(day == days), (clicks * buys)[day == days]


def calibration(file: Path, version: str, task: str, views: pa.Table, chances: np.ndarray) -> float:
    model = recmill.load_model(f"models:/{version}", commands.load(file).tracking_uri)
    return float(model.predict(views)[f"score_{task}"].to_numpy().mean() / chances.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    environment.silence_libraries()
    for seed in range(given.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            truth = simulate(Path(scratch), 10, 20_000, seed)
            pipeline = PIPELINE | {"labels": PIPELINE["labels"] | {"hindsight": "bought"}}
            (file := Path(scratch, "pipeline.yaml")).write_text(yaml.safe_dump(pipeline, sort_keys=False))
            commands.run(commands.load(file, given.set), Days())
            found = {"outcomes": calibration(file, "late/1", "buy", *truth)}
            for name in ("hasty", "hindsight"):
                overrides = [*given.set, f"name={name}", f"model.tasks=[click, {name}]"]
                commands.train(commands.load(file, overrides), Days())
                found[name] = calibration(file, f"{name}/1", name, *truth)
            print(f"Seed {seed}, predicted over true:", ", ".join(f"{name} {own:.3f}" for name, own in found.items()))


if __name__ == "__main__":
    main()
