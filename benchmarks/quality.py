"""Measures the AUC of the shipped examples on public data, beside a one-hot logistic regression on the same split.

    python benchmarks/quality.py DATA [--seeds 3] [--validation] [--set model.type=dlrm] [NAME ...]

DATA holds `movietweetings/`, `kuairand/` and `criteo/`, as `recmill data get` leaves them. The baseline reads the raw
files with pandas and shares no code with recmill. With --validation the test rows are left out and the same split is
made of the rest: that is the one to choose settings on.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from recmill.examples.pipeline_files import copy_example_pipeline


class BaselineRows(NamedTuple):
    """Rows in order, with a `label` and features. The last `test_row_count` rows are the test set."""

    rows: pd.DataFrame
    test_row_count: int


def read_movietweetings(folder: Path, last_day: str | None) -> BaselineRows:
    """Reads the ratings up to `last_day`. The test is the last fifth by time."""
    options: dict[str, Any] = {"sep": "::", "engine": "python", "dtype": str}
    ratings = pd.read_csv(folder / "ratings.dat", names=["user", "movie", "rating", "ts"], **options)
    movies = pd.read_csv(folder / "movies.dat", names=["movie", "title", "genres"], **options)
    rows = ratings.merge(movies, how="left").astype({"ts": int}).sort_values("ts", kind="stable")
    if last_day:
        rows = rows[pd.to_datetime(rows.ts, unit="s").dt.strftime("%F") <= last_day]
    rows = rows.assign(label=rows.rating.astype(int) >= 8, genres=rows.genres.fillna("").str.split("|"))
    return BaselineRows(rows[["label", "user", "movie", "genres"]], round(len(rows) / 5))


def read_kuairand(folder: Path, last_day: str | None, label: str = "is_click") -> BaselineRows:
    """Reads the log up to `last_day`. The test is the last three days."""
    day_folders = sorted((folder / "log").iterdir())
    days = [pd.read_parquet(day) for day in day_folders if day.name <= f"dt={last_day or '9999'}"]
    videos = pd.read_csv(folder / "video_features_basic_pure.csv", dtype={"tag": str})
    rows = pd.concat(days).merge(videos, how="left", on="video_id")
    ids = rows[["user_id", "video_id", "author_id", "tab"]].astype(str)
    return BaselineRows(ids.assign(label=rows[label], tag=rows.tag.fillna("").str.split(",")), sum(map(len, days[-3:])))


def read_criteo(folder: Path, last_day: str | None) -> BaselineRows:
    """Reads the whole file, which has no days. The test is its last fifth."""
    rows = pd.read_csv(next(folder.glob("train.t*")), sep="\t", header=None, dtype=str).add_prefix("c")
    counts = rows.iloc[:, 1:14].astype(float).fillna(0)
    # One-hot on the logarithm of each count, as is usual for this data.
    rows.iloc[:, 1:14] = np.floor(np.sign(counts) * np.log2(1 + counts.abs())).astype(str)
    return BaselineRows(rows.fillna("").assign(label=rows.c0 == "1").drop(columns="c0"), round(len(rows) / 5))


@dataclass(frozen=True)
class QualityDataset:
    """How the baseline reads a data set, and which days recmill's example of the same name is given."""

    read: Callable[[Path, str | None], BaselineRows]
    last_day_before_test: str | None = None
    """Where the rows end with --validation. It is None if the files have no days."""
    day_arguments: tuple[str, ...] = ()
    """Extra arguments for recmill's commands, such as --date for files that have no days."""


DATASETS = {
    "movietweetings": QualityDataset(read_movietweetings, "2013-07-30"),
    "kuairand": QualityDataset(read_kuairand, "2022-05-05"),
    "criteo": QualityDataset(read_criteo, day_arguments=("--date", "2014-06-01")),
}


def logistic_aucs(baseline_rows: BaselineRows) -> list[float]:
    """Returns the test AUC at scikit-learn's default strength of regularization, and at ten times that."""
    labels = baseline_rows.rows["label"].to_numpy()
    features = DictVectorizer().fit_transform(baseline_rows.rows.drop(columns="label").to_dict("records"))
    train, test = slice(-baseline_rows.test_row_count), slice(-baseline_rows.test_row_count, None)
    models = [LogisticRegression(C=c, max_iter=1000).fit(features[train], labels[train]) for c in (1, 0.1)]
    return [float(roc_auc_score(labels[test], model.decision_function(features[test]))) for model in models]


def copy_example_with_data(example: str, data: Path, scratch: Path) -> Path:
    """Copies an example's pipeline file into `scratch`, links the data's files beside it, and returns the copy."""
    pipeline = copy_example_pipeline(example, scratch)
    for entry in data.resolve().iterdir():
        if not (entry.suffix == ".yaml" or entry.name.startswith(("store", "mlflow.db", "mlartifacts"))):
            (scratch / entry.name).symlink_to(entry)
    return pipeline


def run_example(name: str, data: Path, arguments: list[str], seeds: int) -> list[dict[str, Any]]:
    """Runs `recmill run` on an example once for each seed, and returns the JSON results."""
    with tempfile.TemporaryDirectory() as scratch:
        pipeline = copy_example_with_data(name, data, Path(scratch))
        command = [sys.executable, "-m", "recmill", "run", str(pipeline), "--restart", "--json", *arguments]
        return [json.loads(subprocess.check_output([*command, f"--set=train.seed={seed}"])) for seed in range(seeds)]


def main() -> None:
    """Prints a row for each data set that is there."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(DATASETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()

    lines = ["| Data | Test rows | recmill, mean AUC | Each seed | Logistic, C = 1 | C = 0.1 |", "|---" * 6 + "|"]
    for name in options.names:
        dataset, folder = DATASETS[name], min(options.data.glob(f"{name}*"), default=None)
        last_day = dataset.last_day_before_test if options.validation else None
        if folder is None or (options.validation and last_day is None):
            print(f"Skipping {name}: it has no {'validation split' if folder else 'folder'}.", file=sys.stderr)
            continue
        arguments = [*dataset.day_arguments, *(f"--set={override}" for override in options.set)]
        if last_day:
            arguments += ["--end", last_day]
        runs = run_example(name, folder, arguments, options.seeds)
        baseline_rows = dataset.read(folder, last_day)
        if runs[0]["eval_rows"] != baseline_rows.test_row_count:
            sys.exit(
                f"{name}: recmill held out {runs[0]['eval_rows']} rows and the baseline {baseline_rows.test_row_count}."
            )
        aucs = [run["metrics"]["auc"] for run in runs]
        by_seed = ", ".join(f"{auc:.4f}" for auc in aucs)
        baselines = " | ".join(f"{auc:.4f}" for auc in logistic_aucs(baseline_rows))
        lines.append(f"| {name} | {baseline_rows.test_row_count:,} | {np.mean(aucs):.4f} | {by_seed} | {baselines} |")

    print("\n".join(lines))


if __name__ == "__main__":
    main()
