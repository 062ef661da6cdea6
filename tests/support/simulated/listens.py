"""Four days of music plays for sequential models. A user mostly plays the next track, and keeps a mood for a while."""

import numpy as np

from tests.support.project import DAY1_START, Project, nth_day

USERS_PER_DAY = 30  # on each day; two leave and two arrive overnight
TRACK_COUNT = 40
GENRE_COUNT = 4
ROWS_PER_DAY = 900  # of each day
TIMELINE_LENGTH = 12  # of the timeline `seen`
TIMELINE = {
    "type": "timeline",
    "by": "user",
    "length": TIMELINE_LENGTH,
    "refresh": "event",
    "ties": "source_order",
    "parts": 2,
}
FEATURES = {
    "user": {"type": "id", "zch": {"size": 128, "buckets": 2}},
    "item": {"type": "id", "zch": {"size": 128, "buckets": 2}},
    "genre": {"type": "id", "vocab": {"size": 8}},
    "tags": {"type": "id", "separator": "|", "hash_bucket_size": 7},
    "volume": {"type": "raw"},
    "action": {
        "type": "expr",
        "expr": "if(volume > 0.09, null, cast(liked as int))",
        "num_buckets": 2,
        "stub_type": True,
    },
    "seen": TIMELINE | {"input": ["item", "genre", "tags", "action", "keen"]},
    "loved": TIMELINE | {"input": "item", "where": "keen = 1", "length": 3, "refresh": "daily"},
}

_NEXT_ITEM = ["model.label=played", "train.batch_size=2", "train.sparse_optimizer.lr=0.2"]
_DLRM_HSTU = [
    "model={type: dlrm_hstu, embedding_dim: 8, width: 16, heads: 2, tasks: [keen, loud]}",
    "train.batch_size=32",
]
# The overrides with which each model learns these days. "ultra" has all of DLRM-HSTU's ways to save work switched on.
VARIANTS = {
    "hstu": ["model={type: hstu, embedding_dim: 10, heads: 2, dropout: 0.05, temperature: 0.2}", *_NEXT_ITEM],
    "sasrec": ["model={type: sasrec, embedding_dim: 10, heads: 2, dropout: 0.05, temperature: 0.2}", *_NEXT_ITEM],
    "dlrm_hstu": _DLRM_HSTU,
    "ultra": [
        *_DLRM_HSTU,
        "model.layers=3",
        "model.semi_local={window: 3, first: 4}",
        "model.truncation={after: 2, events: 2}",
        "model.quota={of: seen_action, events: 4}",
        "model.stochastic_length=1.5",
        "model.recompute=true",
        "model.groups.context=[user, volume]",
    ],
}


def simulate_plays():
    """The raw rows of all four days, in order of time."""
    rng = np.random.default_rng(0)
    last_track = {}
    last_liked = {}
    rows = []
    for day in range(4):
        for second in (
            np.sort(rng.integers(400, size=ROWS_PER_DAY)) * 200
        ):  # few distinct times, so that a user has ties
            user = int(rng.integers(USERS_PER_DAY) + 2 * day)
            plays_next = user in last_track and rng.random() < 0.7
            track = (last_track[user] + 1) % TRACK_COUNT if plays_next else int(rng.integers(TRACK_COUNT))
            liked = last_liked.get(user, user % 2) != (rng.random() < 0.15)
            last_track[user] = track
            last_liked[user] = liked
            rows.append(
                {
                    "ts": DAY1_START + day * 86_400 + int(second),
                    "user": None if len(rows) % 101 == 0 else user,
                    "item": None if len(rows) % 89 == 0 else f"t{track}",
                    "genre": f"g{track % GENRE_COUNT}",
                    "tags": "|".join("abc"[: track % 3]),
                    "volume": round(rng.random() / 10, 3),
                    "liked": bool(liked),
                }
            )
    return rows


def write_listens(folder):
    """Writes the events and the pipeline file, and returns the project. It builds no store."""
    project = Project(folder)
    rows = simulate_plays()
    for day in range(4):
        day_rows = rows[day * ROWS_PER_DAY : (day + 1) * ROWS_PER_DAY]
        columns = {name: [row[name] for row in day_rows] for name in day_rows[0]}
        project.write(f"events/{nth_day(day)}/part.parquet", columns)
    return project.configure(
        source={"path": "events/{dt}", "time": "ts"},
        labels={"played": "volume >= 0", "keen": "liked", "loud": "genre = 'g0'"},
        features=FEATURES,
        catalogue={"item": "item", "features": ["genre"]},
        retrieval={"user": "user", "features": ["seen", "volume"], "k": 3, "negatives": {"uniform": 20}},
        model={"type": "hstu", "label": "played"},
        train={"score_days": False, "dense_optimizer": {"lr": 0.01}},
    )


def with_timelines(rows, first_index):
    """Returns the rows from `first_index` on, each with its user's earlier events, as a request would supply them."""
    requests = []
    for index, row in enumerate(rows[first_index:], first_index):
        seen = [event for event in rows[:index] if event["user"] == row["user"] and row["user"] is not None]
        loved = [event for event in seen if event["liked"]]
        timelines = {
            "seen_item": [event["item"] for event in seen],
            "seen_genre": [event["genre"] for event in seen],
            "seen_tags": [event["tags"] for event in seen],
            "seen_action": [None if event["volume"] > 0.09 else int(event["liked"]) for event in seen],
            "seen_keen": [float(event["liked"]) for event in seen],
            "seen_time": [event["ts"] for event in seen],
            "loved_item": [event["item"] for event in loved],
            "loved_time": [event["ts"] for event in loved],
        }
        requests.append(row | timelines)
    return requests
