"""Every retrieval model on MovieLens-1M, as one table.

    python -m benchmarks.retrieval DATA [NAME ...] [--set train.seed=1]

DATA holds `movielens/`, as `recmill data get` leaves it. Each model goes through the shipped example, with the
overrides below.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import quality
from features.columns.days import Days
from recmill import environment
from recmill.api import commands
from recmill.examples.datasets import TEN_CORE, write_ten_core
from trainer.metrics.top_k import TOP_K_METRICS
from trainer.tracking.connection import connected

DAY, WITH_HISTORY = "2003-02-28", ["retrieval.features=[age, gender, seen]", "train.epochs=3"]
MODELS = {
    "dssm": [],
    "dssm_history": WITH_HISTORY,
    "dat": ["model.type=dat"],
    "mind": ["model.type=mind", *WITH_HISTORY],
    "tdm": ["model.type=tdm", *WITH_HISTORY],
}


def measured(
    data: Path, scratch: Path, names: Sequence[str], overrides: Sequence[str] = ()
) -> Iterator[dict[str, float]]:
    file, days = quality.beside_its_data("movielens_retrieval", data, scratch), Days.parse(DAY)
    if not (scratch / TEN_CORE).exists():
        write_ten_core(min(data.glob("ratings.dat*")), scratch / TEN_CORE)
    rows = commands.fg(commands.load(file, overrides), days)["rows"]
    for name in names:
        pipeline = commands.load(file, [*MODELS[name], "tracking.report=false", *overrides])
        run_id = commands.train(pipeline, days, restart=True)["run_id"]
        with connected(pipeline.tracking_uri) as client:
            curve = [point.value for point in client.get_metric_history(run_id, "validation_recall_at_10")]
            yield client.get_run(run_id).data.metrics | {
                "rows": rows,
                "validation": max(curve),
                "epoch": 1 + curve.index(max(curve)),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    environment.silence_libraries()

    print(
        "| Model | Recall | Hit rate | NDCG | MRR | Coverage | Index recall | Validation recall | Best epoch | Rows/s |"
    )
    print("| --- " * 10 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        runs = measured(min(options.data.glob("movielens*")), Path(scratch), options.names, options.set)
        for name, own in zip(options.names, runs, strict=True):
            figures = [
                *(own[f"{metric}_at_10"] for metric in TOP_K_METRICS),
                own["export_index_recall"],
                own["validation"],
            ]
            cells = [*(f"{value:.4f}" for value in figures), str(own["epoch"]), f"{own['rows_per_second'] / 1000:.0f}k"]
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    print(f"| Popularity | {own['popular_recall_at_10']:.4f} | | {own['popular_ndcg_at_10']:.4f} |" + " |" * 6)


if __name__ == "__main__":
    main()
