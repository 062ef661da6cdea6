"""Measures every retrieval model on MovieLens-1M, and prints the figures as one table.

    python -m benchmarks.retrieval DATA [NAME ...] [--set train.seed=1]

DATA holds `movielens/`, as `recmill data get` leaves it. Each model goes through the shipped example, with the
overrides below.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import quality
from benchmarks.common.command_line import public_data_parser
from benchmarks.common.logged_metrics import final_metrics, metric_history
from benchmarks.common.markdown import table_header, table_row
from features.columns.days import Days
from recmill import environment
from recmill.api import commands
from recmill.examples.datasets import TEN_CORE, write_ten_core
from trainer.metrics.top_k import TOP_K_METRICS

DAY = "2003-02-28"
WITH_HISTORY = ["retrieval.features=[age, gender, seen]", "train.epochs=3"]
MODEL_OVERRIDES = {
    "dssm": [],
    "dssm_history": WITH_HISTORY,
    "dat": ["model.type=dat"],
    "mind": ["model.type=mind", *WITH_HISTORY],
    "tdm": ["model.type=tdm", *WITH_HISTORY],
}


def train_models(
    data: Path, scratch: Path, names: Sequence[str], overrides: Sequence[str] = ()
) -> Iterator[dict[str, float]]:
    """Builds one store in `scratch`, trains each named model on it, and yields each run's logged metrics.

    They are joined by the store's `rows`, the best `epoch`, and that epoch's `validation` recall.
    """
    file, days = quality.copy_example_with_data("movielens_retrieval", data, scratch), Days.parse(DAY)
    if not (scratch / TEN_CORE).exists():
        write_ten_core(min(data.glob("ratings.dat*")), scratch / TEN_CORE)
    rows = commands.fg(commands.load_pipeline(file, overrides), days)["rows"]
    for name in names:
        pipeline = commands.load_pipeline(file, [*MODEL_OVERRIDES[name], "tracking.report=false", *overrides])
        run_id = commands.train(pipeline, days, restart=True)["run_id"]
        recalls = metric_history(pipeline, run_id, "validation_recall_at_10")
        best = max(recalls)
        yield final_metrics(pipeline, run_id) | {"rows": rows, "validation": best, "epoch": 1 + recalls.index(best)}


def main() -> None:
    """Prints a row for each model, and one for recommending the most popular films."""
    options = public_data_parser(__doc__, MODEL_OVERRIDES).parse_args()
    environment.silence_libraries()

    headings = ["Recall", "Hit rate", "NDCG", "MRR", "Coverage", "Index recall", "Validation recall"]
    metric_names = [*(f"{metric}_at_10" for metric in TOP_K_METRICS), "export_index_recall", "validation"]
    print(table_header("Model", *headings, "Best epoch", "Rows/s"))
    with tempfile.TemporaryDirectory() as scratch:
        runs = train_models(min(options.data.glob("movielens*")), Path(scratch), options.models, options.overrides)
        for name, metrics in zip(options.models, runs, strict=True):
            cells = [f"{metrics[metric]:.4f}" for metric in metric_names]
            speed = f"{metrics['rows_per_second'] / 1000:.0f}k"
            print(table_row(f"`{name}`", *cells, metrics["epoch"], speed), flush=True)
    recall, ndcg = metrics["popular_recall_at_10"], metrics["popular_ndcg_at_10"]
    print(table_row("Popularity", f"{recall:.4f}", "", f"{ndcg:.4f}", *[""] * 6))


if __name__ == "__main__":
    main()
