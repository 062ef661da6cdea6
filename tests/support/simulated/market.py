"""Random rows with a column for every type of feature, and a project, the market, that uses them all."""

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.project import DAY1_START, Project

WORDS = ["tea", "jam", "oat", "fig"]
OPERATOR_SOURCE = """
import pyarrow.compute as pc

class Discount:
    def __init__(self, share):
        self.share = share

    def __call__(self, price):
        return pc.multiply(price, 1 - self.share)
"""
SEQUENCE = {"delimiter": ";", "length": 3}
# The features that a row's own columns are enough for.
STATELESS_FEATURES = {
    "user": {"type": "id", "zch": {"size": 64}},
    "item": {"type": "id", "zch": {"size": 64, "buckets": 2}},
    "other": {"type": "id", "embedding_name": "item"},
    "words": {"type": "id", "separator": "|", "vocab_file": "words.txt", "pooling": "mean"},
    "liking": {
        "type": "id",
        "input": "pairs",
        "separator": "|",
        "weighted": True,
        "default": "none",
        "zch": {"size": 16},
    },
    "price": {"type": "raw", "normalizer": {"method": "expression", "expr": "sqrt(x)"}, "default": -1},
    "band": {"type": "raw", "input": "price", "boundaries": [2, 5], "stub_type": True},
    "crossed": {"type": "combo", "input": ["band", "user"], "hash_bucket_size": 99},
    "looked": {"type": "lookup", "input": ["pairs", "words"], "separator": "|", "combiner": "max"},
    "matched": {"type": "match", "input": ["nested", "word", "user"], "boundaries": [3]},
    "formula": {"type": "expr", "expr": "if(price > 4, looked, -user) / 2"},
    "shared": {"type": "overlap", "input": ["words", "title"], "separator": "|", "method": "query_common_ratio"},
    "dotted": {"type": "kv_dot", "input": ["pairs", "words"], "separator": "|"},
    "masked": {"type": "bool_mask", "input": ["words", "mask"], "separator": "|", "vocab_list": WORDS},
    "worth": {
        "type": "combine",
        "input": "words",
        "separator": "|",
        "value_map": {"tea": 1, "jam": 2},
        "num_buckets": 9,
    },
    "tokens": {"type": "tokenize", "input": "title", "tokenizer": "tokenizer.json"},
    "hour": {"type": "calendar", "input": "ts", "part": "hour"},
    "cheaper": {
        "type": "python",
        "input": "price",
        "operator": "operators.py:Discount",
        "options": {"share": 0.5},
        "input_types": ["number"],
    },
    "trail": {"type": "id", "sequence": SEQUENCE | {"group": "recent"}, "embedding_name": "item"},
    "stays": {"type": "raw", "sequence": SEQUENCE | {"group": "recent"}, "normalizer": "log1p"},
    "ratios": {"type": "expr", "expr": "stays / price", "sequence": SEQUENCE | {"fields": ["stays"]}},
}
# Also those that are fitted, joined from side tables, or computed from earlier events.
MARKET_FEATURES = STATELESS_FEATURES | {
    "user": {"type": "id", "zch": {"size": 60, "buckets": 5}},
    "item": {"type": "id", "zch": {"size": 140, "buckets": 7}},
    "word": {"type": "id", "vocab": {"size": 3}, "default": "oat"},
    "type": {"type": "id", "input": "word", "hash_bucket_size": 7},
    "level": {"type": "raw", "input": "price", "quantiles": 4},
    "scaled": {"type": "raw", "input": "price", "normalizer": "zscore"},
    "shelf": {"type": "id", "hash_bucket_size": 300},
    "tags": {"type": "id", "separator": "|", "pooling": "mean", "zch": {"size": 150, "buckets": 5}},
    "weight": {"type": "raw", "normalizer": "log1p"},
    "floor": {"type": "id", "zch": {"size": 8}},
    "taste": {"type": "combo", "input": ["user", "shelf"], "default": "none", "zch": {"size": 120, "buckets": 4}},
    "seen": {"type": "history", "input": "item", "by": "user", "length": 5},
    "eager": {"type": "rate", "input": "click", "by": "user", "window": "2d", "normalizer": "zscore"},
    "views": {"type": "count", "by": ["item", "word"], "boundaries": [1, 3]},
}


def write_feature_files(project):
    """Writes the tokenizer, the vocabulary and the user's operator that STATELESS_FEATURES names."""
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", *WORDS])}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("|", "removed")
    project.write("tokenizer.json", tokenizer.to_str())
    project.write("words.txt", "tea\r\njam\r\n")
    project.write("operators.py", OPERATOR_SOURCE)


def random_rows(seed, count, days=2):
    """Raw rows from DAY1 on, in order of time. A tenth of the values are null, but for sequences, times and labels."""
    rng = np.random.default_rng(seed)

    def sample(population, max_length):
        return [population[n] for n in rng.integers(len(population), size=rng.integers(max_length + 1))]

    def random_row():
        words = sample(WORDS, 3)
        trail = sample(range(20), 5)
        fields = {
            "user": int(rng.integers(6)),
            "item": int(rng.integers(20)),
            "other": int(rng.integers(30)),
            "price": float(rng.integers(40) / 4),
            "word": WORDS[rng.integers(4)],
            "words": "|".join(words),
            "title": "|".join(sample(WORDS, 4)),
            "mask": "|".join(str(rng.random() < 0.5).lower() for _ in words),
            "pairs": "|".join(f"{word}:{rng.integers(8) / 2}" for word in sorted(set(sample(WORDS, 3)))),
            "nested": "|".join(f"{word}^0:1,1:4,2:{n}" for n, word in enumerate(WORDS[: rng.integers(5)])),
        }
        fields = {name: None if rng.random() < 0.1 else value for name, value in fields.items()}
        sequences = {"trail": ";".join(map(str, trail)), "stays": ";".join(str(rng.integers(99)) for _ in trail)}
        return (
            fields | sequences | {"ts": DAY1_START + int(rng.integers(days * 86_400)), "clicked": int(rng.integers(2))}
        )

    return sorted((random_row() for _ in range(count)), key=lambda row: row["ts"])


def market_rows():
    return random_rows(0, 800, days=4)


def write_market(folder):
    """Writes four days of events, a chain of two side tables and the pipeline file, and returns the project."""
    project = Project(folder)
    write_feature_files(project)
    project.write("log.parquet", pa.Table.from_pylist(market_rows()))
    items = (f"{n},s{n % 4},{'|'.join('abcde'[n % 3 : n % 6])},{n * 1.5 if n % 5 else -1}\n" for n in range(17))
    project.write("items.csv", "item,shelf,tags,weight\n" + "".join(items))
    project.write("shelves.parquet", {"shelf": ["s0", "s1", "s2"], "floor": [1, 2, None]})
    joins = [{"path": "items.csv", "key": "item", "null_values": [-1]}, {"path": "shelves.parquet", "key": "shelf"}]
    source = {"path": "log.parquet", "time": "ts", "joins": joins, "null_values": ["?"]}
    return project.configure(source=source, features=MARKET_FEATURES, train={"batch_size": 32})
