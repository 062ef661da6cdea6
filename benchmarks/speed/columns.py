"""The shape of the simulated rows, the sizes of every contender's network, and the pipeline file that says both."""

from pathlib import Path
from typing import Any

NUMBERS = [f"i{n}" for n in range(13)]
IDS = {f"c{n}": round(10 ** (1 + n / 5)) for n in range(26)}
"""How many ids each column can hold: from ten to a million."""
TABLE_ROWS = {name: count * 3 // 2 for name, count in IDS.items()}
LISTS = list(IDS)[2::4]
"""In ragged rows, these hold from none to `LONGEST` ids."""
LONGEST = 20
DAY, NEXT_DAY = "2025-01-01", "2025-01-02"

BATCH, DIM, BOTTOM, TOP = 4096, 16, (64,), (64, 32)
EMBEDDING_L2 = 0.1
"""In the DLRM stages both contenders have this fixed penalty, so that they train the same model."""
MIN_COUNT = 10
"""In the DeepFM stage an id needs this many events for a vector of its own, as is usual with Criteo's data."""


def sections(events: Path, store: Path, zch: dict[str, Any] | None, model: str = "dlrm") -> dict[str, Any]:
    """A pipeline file. Without `zch` options, ids are hashed into tables of the same size."""
    tables = {
        name: {"hash_bucket_size": rows} if zch is None else {"zch": {"size": rows} | zch}
        for name, rows in TABLE_ROWS.items()
    }
    return {
        "name": "bench",
        "store": str(store),
        "source": {"path": f"{events}/{{dt}}"},
        "labels": {"click": "label"},
        "features": {name: {"type": "raw", "normalizer": "log1p"} for name in NUMBERS}
        | {name: {"type": "id"} | table for name, table in tables.items()},
        "model": {"type": model, "embedding_dim": DIM, "hidden": TOP},
        "train": {"batch_size": BATCH},
    }
