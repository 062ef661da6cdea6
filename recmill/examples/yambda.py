"""Yambda's files as the DLRMv4 pipelines read them, and simulated ones in the same schema."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EVENTS, KINDS = "multi_event.parquet", ("artist", "album")
FILES = (EVENTS, *(f"{kind}s.parquet" for kind in KINDS))
EVENT_TYPES = {"listen": 0.9, "like": 0.06, "dislike": 0.02, "unlike": 0.015, "undislike": 0.005}


def downloads(size: str) -> tuple[str, ...]:
    return f"flat/{size}/{EVENTS}", *(f"{kind}_item_mapping.parquet" for kind in KINDS)


def prepare(folder: Path) -> None:
    """An item may have several artists and albums. It keeps the last of each."""
    pq.read_schema(folder / EVENTS).field("played_ratio_pct")
    for kind in KINDS:
        pairs = pq.read_table(folder / f"{kind}_item_mapping.parquet", columns=["item_id", f"{kind}_id"])
        from_the_end = np.unique(pairs["item_id"].to_numpy()[::-1], return_index=True)[1]
        pq.write_table(pairs.take(len(pairs) - 1 - from_the_end), folder / f"{kind}s.parquet")


def simulate(folder: Path, users: int = 40, days: int = 12, mean_events: int = 250, items: int = 600) -> None:
    """Each user plays some artists to the end, and skips others. Times are in steps of 5 seconds, as Yambda's are."""
    rng = np.random.default_rng(0)
    artists = rng.integers(1, items // 20, items + 1)
    user = np.repeat(np.arange(users), rng.geometric(1 / mean_events, users))
    item, times = 1 + (rng.random(len(user)) ** 2 * items).astype(int), rng.integers(days * 288, size=len(user)) * 300
    kind = rng.choice(list(EVENT_TYPES), len(user), p=list(EVENT_TYPES.values()))
    fond = (artists[item] % 4 + user % 2 > 1) != (rng.random(len(user)) < 0.1)
    played, others = (
        np.where(fond, rng.integers(50, 130, len(user)), rng.integers(50, size=len(user))),
        kind != "listen",
    )
    columns = {
        "uid": pa.array((user + 1) * 100, pa.uint32()),
        "timestamp": pa.array(times, pa.uint32()),
        "item_id": pa.array(item, pa.uint32()),
        "is_organic": pa.array(rng.integers(2, size=len(user)), pa.uint8()),
        "played_ratio_pct": pa.array(played, pa.uint16(), mask=others),
        "track_length_seconds": pa.array(120 + item % 30 * 5, pa.uint32(), mask=others),
        "event_type": pa.array(kind).dictionary_encode(),
    }
    pq.write_table(pa.table(columns).take(np.lexsort((times, user))), folder / EVENTS)
    listed = np.concatenate([np.arange(1, items // 10), np.flatnonzero(np.arange(items + 1) % 25)])
    for name, ids in zip(KINDS, (artists[listed], 1 + listed // 8), strict=True):
        ids = np.where(np.arange(len(listed)) < items // 10 - 1, 1, ids)  # these are listed again, with another
        pairs = {f"{name}_id": pa.array(ids, pa.uint32()), "item_id": pa.array(listed, pa.uint32())}
        pq.write_table(pa.table(pairs), folder / f"{name}_item_mapping.parquet")
    prepare(folder)
