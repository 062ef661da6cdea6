"""Simulates a shop's logs. Users and items come and go, and each impression's true click probability is known."""

from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from features.columns.days import day_span
from features.columns.times import SECOND

FIRST_DAY = date(2025, 3, 3)
USERS = 2_400
ITEMS = 1_200
CATEGORIES = ("books", "garden", "kitchen", "music", "outdoors", "shoes", "tools", "toys")
TAGS = {"bestseller": 0.5, "eco": 0.1, "gift": 0.0, "refurbished": -0.6, "sale": 0.4}
"""What each tag adds to the logit of a click."""
DEVICES = {"phone": 0.0, "tablet": -0.2, "desktop": 0.3}
"""What each device adds to the logit of a click."""


@dataclass(frozen=True)
class Population:
    """Users or items. Each is active from one day number to another, and is drawn in proportion to its weight."""

    first_day: np.ndarray
    end_day: np.ndarray
    """The day number at which each user or item stops being active."""
    weight: np.ndarray

    @classmethod
    def draw(cls, size: int, rng: np.random.Generator) -> "Population":
        """A random population, some of whom are already there on day 0 and some of whom come later."""
        first_day = rng.uniform(-12, 16, size)
        return cls(first_day, first_day + rng.uniform(4, 20, size), rng.lognormal(0, 0.8, size))

    def sample(self, day: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws `count` indices, with replacement, from the members who are active on day number `day`."""
        weight = self.weight * ((self.first_day <= day) & (day < self.end_day))
        return rng.choice(len(weight), count, p=weight / weight.sum())


def simulate(folder: Path, days: int = 14, rows: int = 10_000, seed: int = 0) -> list[Path]:
    """Writes `items.csv` and a file a day under `events/`, leaving any that exists alone. Returns the days' files."""
    rng = np.random.default_rng(seed)
    users = Population.draw(USERS, rng)
    items = Population.draw(ITEMS, rng)
    user_bias = rng.normal(0, 0.7, USERS)
    category_affinity = rng.normal(0, 0.7, (USERS, len(CATEGORIES)))
    category = rng.integers(len(CATEGORIES), size=ITEMS)
    price = np.round(rng.lognormal(3, 0.8, ITEMS), 2)
    has_tags = rng.random((ITEMS, len(TAGS))) < 0.25
    item_bias = rng.normal(0, 0.7, ITEMS) + has_tags @ np.array(list(TAGS.values())) - 0.4 * (np.log(price) - 3)
    item_ids = np.array([f"sku-{number:04d}" for number in range(ITEMS)])
    tags = ["|".join(np.array(list(TAGS))[has_tag]) for has_tag in has_tags]
    _write_csv_once(
        folder / "items.csv", item=item_ids, category=np.array(CATEGORIES)[category], tags=tags, price=price
    )

    files = []
    for day_number in range(days):
        day = FIRST_DAY + timedelta(day_number)
        user = users.sample(day_number, rows, rng)
        item = items.sample(day_number, rows, rng)
        device = rng.choice(len(DEVICES), rows, p=[0.6, 0.1, 0.3])
        position = rng.integers(1, 13, rows)
        logit_without_device = (
            -0.9 + user_bias[user] + category_affinity[user, category[item]] + item_bias[item] - 0.5 * np.log(position)
        )
        probability = np.round(1 / (1 + np.exp(-logit_without_device - np.array(list(DEVICES.values()))[device])), 4)
        files.append(folder / "events" / f"{day}.csv")
        _write_csv_once(
            files[-1],
            ts=day_span(day, "UTC")[0] // SECOND + np.sort(rng.integers(86_400, size=rows)),
            user=100_000 + user,
            item=item_ids[item],
            device=np.array(list(DEVICES))[device],
            position=position,
            clicked=(rng.random(rows) < probability).astype(int),
            true_probability=probability,
        )
    return files


def _write_csv_once(path: Path, **columns: object) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_file = path.with_name(f".{path.name}")
        csv.write_csv(pa.table(columns), partial_file, csv.WriteOptions(quoting_style="none", quoting_header="none"))
        partial_file.rename(path)
