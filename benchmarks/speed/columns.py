"""The shape of the simulated rows, and the sizes of the networks that every contender trains on them."""

NUMBERS = [f"i{n}" for n in range(13)]
IDS = {f"c{n}": round(10 ** (1 + n / 5)) for n in range(26)}
"""How many ids each column can hold: from ten to a million."""
TABLE_ROWS = {name: count * 3 // 2 for name, count in IDS.items()}
LISTS = list(IDS)[2::4]
"""In ragged rows, these hold from none to `LONGEST` ids."""
LONGEST = 20
DAY, NEXT_DAY = "2025-01-01", "2025-01-02"

BATCH, DIM, BOTTOM, TOP = 4096, 16, (64,), (64, 32)
MIN_COUNT = 10
"""In the DeepFM stage an id needs this many events for a vector of its own, as is usual with Criteo's data."""
