"""Measures how well a model's conversion rate is calibrated when purchases come days late, on simulated logs.

    python -m benchmarks.late_outcomes [--seeds 8] [--set KEY=VALUE]

Three models are compared. `outcomes` uses recmill's delayed labels. `hasty` is the usual shortcut: it trains on each
day with the purchases that are known by its end, and takes the other views as negatives. `hindsight` has every
purchase at once, and shows how much of the error is the noise of training.
"""

import tempfile
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import recmill
from benchmarks.common.command_line import new_parser
from features.columns.days import Days, day_span
from features.columns.times import SECOND
from recmill import environment
from recmill.api import commands

FIRST_DAY = date(2025, 3, 1)
DAY_SECONDS = 86_400
WINDOW_DAYS = 3
USERS, ITEMS = 300, 60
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
    """Writes the views and orders of `days` days, with `rows` views a day.

    Returns one more day's views, and the true probability that each leads to a purchase within the window.
    """
    rng, count = np.random.default_rng(seed), (days + 1) * rows
    start = day_span(FIRST_DAY, "UTC")[0] // SECOND
    user_effect, item_effect = rng.normal(0, 0.6, USERS), rng.normal(0, 0.6, ITEMS)
    user, item = rng.integers(USERS, size=count), rng.integers(ITEMS, size=count)
    click_probability = _sigmoid(user_effect[user] + item_effect[item])
    buy_probability = _sigmoid(item_effect[item] - 0.3)  # after a click

    view_id = np.arange(count)
    view_day = view_id // rows
    clicked = rng.random(count) < click_probability
    view_time = start + view_day * DAY_SECONDS + rng.integers(DAY_SECONDS, size=count)
    bought = clicked & (rng.random(count) < buy_probability)
    order_time = view_time + rng.integers(WINDOW_DAYS * DAY_SECONDS, size=count)
    order_day = (order_time - start) // DAY_SECONDS

    labels = {"clicked": clicked, "bought_today": bought & (order_day == view_day), "bought": bought}
    views = pa.table({"ts": view_time, "view": view_id, "user": user, "item": item} | labels)
    orders = pa.table({"ts": order_time, "view": view_id})
    for name in ("views", "orders"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for day in range(days):
        name = f"{FIRST_DAY + timedelta(day)}.parquet"
        pq.write_table(views.filter(view_day == day), folder / "views" / name)
        pq.write_table(orders.filter(bought & (order_day == day)), folder / "orders" / name)
    is_unwritten = view_day == days
    return views.filter(is_unwritten), (click_probability * buy_probability)[is_unwritten]


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def calibration(file: Path, version: str, task: str, views: pa.Table, probabilities: np.ndarray) -> float:
    """Returns a task's mean score on `views` over their mean true probability. `version` is as in `late/1`."""
    model = recmill.load_model(f"models:/{version}", commands.load_pipeline(file).tracking_uri)
    return float(model.predict(views)[f"score_{task}"].to_numpy().mean() / probabilities.mean())


def main() -> None:
    """Prints the calibration of the three models for each seed."""
    parser = new_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    environment.silence_libraries()
    sections = PIPELINE | {"labels": PIPELINE["labels"] | {"hindsight": "bought"}}
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            views, probabilities = simulate(Path(scratch), days=10, rows=20_000, seed=seed)
            file = Path(scratch, "pipeline.yaml")
            file.write_text(yaml.safe_dump(sections, sort_keys=False))
            commands.run(commands.load_pipeline(file, options.set), Days())
            ratios = {"outcomes": calibration(file, "late/1", "buy", views, probabilities)}
            for name in ("hasty", "hindsight"):
                overrides = [*options.set, f"name={name}", f"model.tasks=[click, {name}]"]
                commands.train(commands.load_pipeline(file, overrides), Days())
                ratios[name] = calibration(file, f"{name}/1", name, views, probabilities)
        print(f"Seed {seed}, predicted over true:", ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios.items()))


if __name__ == "__main__":
    main()
