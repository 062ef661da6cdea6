"""Four days of simulated plays. A user mostly goes on to the next track, and stays in a mood for a while."""

import numpy as np

from tests.project import MIDNIGHT, Project, nth

USERS, TRACKS, GENRES, ROWS, LENGTH = 30, 40, 4, 900, 12
SEEN = {"type": "timeline", "by": "user", "length": LENGTH, "refresh": "event", "ties": "source_order", "parts": 2}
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
    "seen": SEEN | {"input": ["item", "genre", "tags", "action", "keen"]},
    "loved": SEEN | {"input": "item", "where": "keen = 1", "length": 3, "refresh": "daily"},
}
MODELS = {
    "hstu": "{type: hstu, embedding_dim: 10, heads: 2, dropout: 0.05, temperature: 0.2}",
    "sasrec": "{type: sasrec, embedding_dim: 10, heads: 2, dropout: 0.05, temperature: 0.2}",
    "dlrm_hstu": "{type: dlrm_hstu, embedding_dim: 8, width: 16, heads: 2, tasks: [keen, loud]}",
}


def plays():
    rng, last, moods, rows = np.random.default_rng(0), {}, {}, []
    for day in range(4):
        for moment in np.sort(rng.integers(400, size=ROWS)) * 200:  # so a user has some ties
            user = int(rng.integers(USERS) + 2 * day)
            item = (last[user] + 1) % TRACKS if user in last and rng.random() < 0.7 else int(rng.integers(TRACKS))
            liked = moods.get(user, user % 2) != (rng.random() < 0.15)
            last[user], moods[user] = item, liked
            rows.append(
                {
                    "ts": MIDNIGHT + day * 86_400 + int(moment),
                    "user": None if len(rows) % 101 == 0 else user,
                    "item": None if len(rows) % 89 == 0 else f"t{item}",
                    "genre": f"g{item % GENRES}",
                    "tags": "|".join("abc"[: item % 3]),
                    "volume": round(rng.random() / 10, 3),
                    "liked": bool(liked),
                }
            )
    return rows


def planted_listens(folder):
    project, rows = Project(folder), plays()
    for day in range(4):
        own = rows[day * ROWS :][:ROWS]
        project.write(f"events/{nth(day)}/part.parquet", {name: [row[name] for row in own] for name in own[0]})
    return project.configure(
        source={"path": "events/{dt}", "time": "ts"},
        labels={"played": "volume >= 0", "keen": "liked", "loud": "genre = 'g0'"},
        features=FEATURES,
        catalogue={"item": "item", "features": ["genre"]},
        retrieval={"user": "user", "features": ["seen", "volume"], "k": 3, "negatives": {"uniform": 20}},
        model={"type": "hstu", "label": "played"},
        train={"score_days": False, "dense_optimizer": {"lr": 0.01}},
    )


def settings_of(kind):
    next_item = ["model.label=played", "train.batch_size=2", "train.sparse_optimizer.lr=0.2"]
    return [f"model={MODELS[kind]}", *(["train.batch_size=32"] if kind == "dlrm_hstu" else next_item)]


def with_their_events(rows, first):
    """The rows from that one on, each bringing its user's earlier events."""
    found = []
    for number, row in enumerate(rows[first:], first):
        own = [each for each in rows[:number] if each["user"] == row["user"] and row["user"] is not None]
        loved = [each for each in own if each["liked"]]
        brought = {f"seen_{name}": [each[name] for each in own] for name in ("item", "genre", "tags")}
        brought["seen_action"] = [None if each["volume"] > 0.09 else int(each["liked"]) for each in own]
        brought |= {"seen_keen": [float(each["liked"]) for each in own], "seen_time": [each["ts"] for each in own]}
        brought |= {"loved_item": [each["item"] for each in loved], "loved_time": [each["ts"] for each in loved]}
        found.append(row | brought)
    return found
