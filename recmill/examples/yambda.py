"""Yandex's Yambda music data: prepares its files for the DLRMv4 example pipelines, or simulates them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EVENTS_FILE = "multi_event.parquet"
ITEM_ATTRIBUTES = ("artist", "album")
FILES = (EVENTS_FILE, *(f"{kind}s.parquet" for kind in ITEM_ATTRIBUTES))
EVENT_TYPE_SHARES = {"listen": 0.9, "like": 0.06, "dislike": 0.02, "unlike": 0.015, "undislike": 0.005}


def downloads(size: str) -> tuple[str, ...]:
    """The paths of one size's files ("50m" or "5b") under the publisher's URL."""
    return f"flat/{size}/{EVENTS_FILE}", *(f"{kind}_item_mapping.parquet" for kind in ITEM_ATTRIBUTES)


def prepare(folder: Path) -> None:
    """Writes artists.parquet and albums.parquet with one row an item. If an item has several, the last is kept."""
    pq.read_schema(folder / EVENTS_FILE).field("played_ratio_pct")  # raises KeyError for other data
    for attribute in ITEM_ATTRIBUTES:
        pairs = pq.read_table(folder / f"{attribute}_item_mapping.parquet", columns=["item_id", f"{attribute}_id"])
        from_the_end = np.unique(pairs["item_id"].to_numpy()[::-1], return_index=True)[1]
        pq.write_table(pairs.take(len(pairs) - 1 - from_the_end), folder / f"{attribute}s.parquet")


def simulate(folder: Path, users: int = 40, days: int = 12, mean_events: int = 250, items: int = 600) -> None:
    """Writes simulated files, in which each user plays some artists to the end and skips others.

    Times are in steps of 5 seconds, as Yambda's are.
    """
    rng = np.random.default_rng(0)
    artists = rng.integers(1, items // 20, items + 1)
    user = np.repeat(np.arange(users), rng.geometric(1 / mean_events, users))
    item = 1 + (rng.random(len(user)) ** 2 * items).astype(int)
    times = rng.integers(days * 288, size=len(user)) * 300
    event_type = rng.choice(list(EVENT_TYPE_SHARES), len(user), p=list(EVENT_TYPE_SHARES.values()))
    likes_artist = (artists[item] % 4 + user % 2 > 1) != (rng.random(len(user)) < 0.1)
    percent_played = np.where(likes_artist, rng.integers(50, 130, len(user)), rng.integers(50, size=len(user)))
    not_a_listen = event_type != "listen"
    columns = {
        "uid": pa.array((user + 1) * 100, pa.uint32()),
        "timestamp": pa.array(times, pa.uint32()),
        "item_id": pa.array(item, pa.uint32()),
        "is_organic": pa.array(rng.integers(2, size=len(user)), pa.uint8()),
        "played_ratio_pct": pa.array(percent_played, pa.uint16(), mask=not_a_listen),
        "track_length_seconds": pa.array(120 + item % 30 * 5, pa.uint32(), mask=not_a_listen),
        "event_type": pa.array(event_type).dictionary_encode(),
    }
    pq.write_table(pa.table(columns).take(np.lexsort((times, user))), folder / EVENTS_FILE)
    mapped_items = np.concatenate([np.arange(1, items // 10), np.flatnonzero(np.arange(items + 1) % 25)])
    for name, ids in zip(ITEM_ATTRIBUTES, (artists[mapped_items], 1 + mapped_items // 8), strict=True):
        ids = np.where(np.arange(len(mapped_items)) < items // 10 - 1, 1, ids)  # items that are listed twice
        pairs = {f"{name}_id": pa.array(ids, pa.uint32()), "item_id": pa.array(mapped_items, pa.uint32())}
        pq.write_table(pa.table(pairs), folder / f"{name}_item_mapping.parquet")
    prepare(folder)
