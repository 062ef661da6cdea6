"""Measures every ranking model's AUC and speed on public data, and prints them as one table.

    python -m benchmarks.models DATA [TYPE ...] [--set train.seed=1]

DATA holds `movielens/`, `kuairand/` and `movietweetings/`, as `recmill data get` leaves them. Each model goes through
the shipped example with nothing changed but `model.type`. The logistic regressions share no code with recmill.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import quality
from benchmarks.common.command_line import public_data_parser
from benchmarks.common.logged_metrics import metric_history
from benchmarks.common.markdown import table_header, table_row
from features.columns.days import Days
from recmill import environment
from recmill.api import commands
from trainer.families.ranking import RANKING_MODELS

SPEED = "rows_per_second"


@dataclass(frozen=True)
class DatasetColumns:
    """One data set's columns of the table, and the example that produces them."""

    example: str
    metric_by_heading: dict[str, str]
    day: str | None = None
    """The --date of an example whose files have no days."""


DATASETS = {
    "movielens": DatasetColumns(
        "movielens", {"MovieLens: validation": "validation_auc", "test": "auc", "rows/s": SPEED}, "2003-02-28"
    ),
    "kuairand": DatasetColumns(
        "kuairand_tasks",
        {"KuaiRand: click": "auc/click", "long view": "auc/long_view", "like": "auc/like", "rows/s": SPEED},
    ),
    "movietweetings": DatasetColumns("movietweetings_rates", {"MovieTweetings": "auc", "rows/s": SPEED}),
}


def train_models(
    columns: DatasetColumns, data: Path, model_types: Sequence[str], overrides: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Trains each type of model on one store, and returns each type's value of each metric."""
    figures, days = {}, Days.parse(columns.day)
    with tempfile.TemporaryDirectory() as scratch:
        file = quality.copy_example_with_data(columns.example, data, Path(scratch))
        commands.fg(commands.load_pipeline(file, overrides), days)
        for model_type in (model_types[0], *model_types):  # the first run only loads and compiles
            settings = [f"model.type={model_type}", "tracking.report=false", "train.score_days=false"]
            pipeline = commands.load_pipeline(file, [*settings, *overrides])
            run_id = commands.train(pipeline, days, restart=True)["run_id"]
            # A validation metric has a value for each epoch, and the model is that of the best epoch.
            figures[model_type] = {
                metric: max(metric_history(pipeline, run_id, metric)) for metric in columns.metric_by_heading.values()
            }
    return figures


def baseline_cells(dataset: str, data: Path) -> list[str]:
    """Returns the logistic regression's cells: its AUC on the ids alone, at the better of its two strengths."""
    splits = []
    if dataset == "kuairand":
        splits = [quality.read_kuairand(data, None, label) for label in ("is_click", "long_view", "is_like")]
    elif dataset == "movietweetings":
        splits = [quality.read_movietweetings(data, None)]
    cells = [f"{max(quality.logistic_aucs(split)):.4f}" for split in splits]
    return cells + [""] * (len(DATASETS[dataset].metric_by_heading) - len(cells))


def main() -> None:
    """Prints a row for each type of model, with the best value of each column in bold."""
    options = public_data_parser(__doc__, RANKING_MODELS).parse_args()
    environment.silence_libraries()

    headings, baseline = ["Model"], ["Logistic regression"]
    rows = {model_type: [f"`{model_type}`"] for model_type in options.models}
    for dataset, columns in DATASETS.items():
        folder = min(options.data.glob(f"{dataset}*"), default=None)
        if folder is None:
            print(f"Skipping {dataset}: it has no folder.", file=sys.stderr)
            continue
        figures = train_models(columns, folder, options.models, options.overrides)
        headings += columns.metric_by_heading
        baseline += baseline_cells(dataset, folder)
        for metric in columns.metric_by_heading.values():
            values = {model_type: metrics[metric] for model_type, metrics in figures.items()}
            for model_type, value in values.items():
                cell = f"{value / 1000:.0f}k" if metric == SPEED else f"{value:.4f}"
                rows[model_type].append(f"**{cell}**" if value == max(values.values()) else cell)
    print(table_header(*headings))
    for cells in (*rows.values(), baseline):
        print(table_row(*cells))


if __name__ == "__main__":
    main()
