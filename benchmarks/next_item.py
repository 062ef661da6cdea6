"""HSTU and SASRec on MovieLens-1M's next-item protocol, through the shipped example.

    python -m benchmarks.next_item DATA [hstu] [sasrec] [--set train.seed=1]

DATA holds `movielens/`, as `recmill data get` leaves it. The pipeline's own figures leave out all that a user has seen,
and the protocol only the 200 films of the input. So the registered model is asked again, with those alone excluded.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import quality
from features.columns.days import Days
from recmill import environment
from recmill.api import commands
from trainer.serving.scorer import Scorer
from trainer.tracking.connection import connected
from trainer.tracking.loading import load_scorer

LENGTH, K = 200, 10


def by_the_protocol(model: Scorer, ratings: Path) -> tuple[float, float]:
    """The hit rate and NDCG of each user's last film. Ratings of one second are in the file's order."""
    with pa.input_stream(ratings) as file:
        rows = np.array(file.read().replace(b"::", b" ").split(), np.int64).reshape(-1, 4)
    rows = rows[np.lexsort((rows[:, 3], rows[:, 0]))]
    users = np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1)
    items, times = ([own[-LENGTH - 1 : -1, column].tolist() for own in users] for column in (1, 3))
    lasts = np.array([own[-1] for own in users])
    asked = pa.table({"user": lasts[:, 0], "ts": lasts[:, 3], "seen_item": items, "seen_time": times})
    found = model.recommend(asked, K, exclude=items, keep_seen=True)["items"].to_pylist()
    hits = np.array(found, np.int64) == lasts[:, 1:2]
    return float(hits.any(1).mean()), float((hits / np.log2(np.arange(K) + 2)).sum(1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=["hstu", "sasrec"])
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    environment.silence_libraries()

    data = min(options.data.glob("movielens*"))
    with tempfile.TemporaryDirectory() as scratch:
        file = quality.beside_its_data("movielens_next_item", data, Path(scratch))
        commands.fg(commands.load(file, options.set), Days())
        print("| Model | HR@10 | NDCG@10 | Without all seen films | Rows/s |\n" + "| --- " * 5 + "|")
        for name in options.names:
            pipeline = commands.load(file, [f"name={name}", f"model.type={name}", *options.set])
            result = commands.train(pipeline, Days(), restart=True)
            model = load_scorer(f"models:/{name}/{result['version']}", pipeline.tracking_uri)
            rate, gain = by_the_protocol(model, min(data.glob("ratings.dat*")))
            with connected(pipeline.tracking_uri) as client:
                own = client.get_run(result["run_id"]).data.metrics
            inside = f"{own['hit_rate_at_10']:.4f}, {own['ndcg_at_10']:.4f}"
            print(
                f"| `{name}` | {rate:.4f} | {gain:.4f} | {inside} | {own['rows_per_second'] / 1000:.0f}k |", flush=True
            )
    print(f"| Popularity | | | {own['popular_recall_at_10']:.4f}, {own['popular_ndcg_at_10']:.4f} | |")


if __name__ == "__main__":
    main()
