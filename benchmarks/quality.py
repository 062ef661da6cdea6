"""AUC of the shipped examples on public data, beside a one-hot logistic regression on the same split.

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
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from recmill.examples.pipeline_files import copy_example_pipeline


def movietweetings(folder: Path, end: str | None) -> tuple[pd.DataFrame, int]:
    """Rows in order, with their `label` and features, and how many of the last are the test."""
    options: dict[str, Any] = {"sep": "::", "engine": "python", "dtype": str}
    ratings = pd.read_csv(folder / "ratings.dat", names=["user", "movie", "rating", "ts"], **options)
    movies = pd.read_csv(folder / "movies.dat", names=["movie", "title", "genres"], **options)
    rows = ratings.merge(movies, how="left").astype({"ts": int}).sort_values("ts", kind="stable")
    rows = rows[pd.to_datetime(rows.ts, unit="s").dt.strftime("%F") <= (end or "9999")]
    rows = rows.assign(label=rows.rating.astype(int) >= 8, genres=rows.genres.fillna("").str.split("|"))
    return rows[["label", "user", "movie", "genres"]], round(len(rows) / 5)


def kuairand(folder: Path, end: str | None, label: str = "is_click") -> tuple[pd.DataFrame, int]:
    days = [pd.read_parquet(day) for day in sorted((folder / "log").iterdir()) if day.name <= f"dt={end or '9999'}"]
    videos = pd.read_csv(folder / "video_features_basic_pure.csv", dtype={"tag": str})
    rows = pd.concat(days).merge(videos, how="left", on="video_id")
    ids = rows[["user_id", "video_id", "author_id", "tab"]].astype(str)
    return ids.assign(label=rows[label], tag=rows.tag.fillna("").str.split(",")), sum(map(len, days[-3:]))


def criteo(folder: Path, end: str | None) -> tuple[pd.DataFrame, int]:
    rows = pd.read_csv(next(folder.glob("train.t*")), sep="\t", header=None, dtype=str).add_prefix("c")
    counts = rows.iloc[:, 1:14].astype(float).fillna(0)
    # One-hot on the logarithm of each count, as is usual for this data.
    rows.iloc[:, 1:14] = np.floor(np.sign(counts) * np.log2(1 + counts.abs())).astype(str)
    return rows.fillna("").assign(label=rows.c0 == "1").drop(columns="c0"), round(len(rows) / 5)


@dataclass(frozen=True)
class Case:
    rows: Callable[[Path, str | None], tuple[pd.DataFrame, int]]
    last_day_before_test: str | None = None
    days: tuple[str, ...] = ()


CASES = {
    "movietweetings": Case(movietweetings, "2013-07-30"),
    "kuairand": Case(kuairand, "2022-05-05"),
    "criteo": Case(criteo, days=("--date", "2014-06-01")),
}


def logistic_aucs(rows: pd.DataFrame, test_rows: int) -> list[float]:
    """At scikit-learn's default strength of regularization, and at ten times that."""
    labels, features = rows.pop("label").to_numpy(), DictVectorizer().fit_transform(rows.to_dict("records"))
    models = [LogisticRegression(C=c, max_iter=1000).fit(features[:-test_rows], labels[:-test_rows]) for c in (1, 0.1)]
    return [float(roc_auc_score(labels[-test_rows:], m.decision_function(features[-test_rows:]))) for m in models]


def beside_its_data(example: str, data: Path, scratch: Path) -> Path:
    """A fresh copy of an example, among links to the data's files."""
    pipeline = copy_example_pipeline(example, scratch)
    for entry in data.resolve().iterdir():
        if not (entry.suffix == ".yaml" or entry.name.startswith(("store", "mlflow.db", "mlartifacts"))):
            (scratch / entry.name).symlink_to(entry)
    return pipeline


def recmill_runs(name: str, data: Path, arguments: list[str], seeds: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        pipeline = beside_its_data(name, data, Path(scratch))
        command = [sys.executable, "-m", "recmill", "run", str(pipeline), "--restart", "--json", *arguments]
        return [json.loads(subprocess.check_output([*command, f"--set=train.seed={seed}"])) for seed in range(seeds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()

    lines = ["| Data | Test rows | recmill, mean AUC | Each seed | Logistic, C = 1 | C = 0.1 |", "|---" * 6 + "|"]
    for name in options.names:
        case, folder = CASES[name], min(options.data.glob(f"{name}*"), default=None)
        end = case.last_day_before_test if options.validation else None
        if folder is None or (options.validation and end is None):
            print(f"Skipping {name}: it has no {'validation split' if folder else 'folder'}.", file=sys.stderr)
            continue
        arguments = [*case.days, *(["--end", end] if end else []), *(f"--set={item}" for item in options.set)]
        runs, (rows, test_rows) = recmill_runs(name, folder, arguments, options.seeds), case.rows(folder, end)
        if runs[0]["eval_rows"] != test_rows:
            sys.exit(f"{name}: recmill held out {runs[0]['eval_rows']} rows and the baseline {test_rows}.")
        aucs = [run["metrics"]["auc"] for run in runs]
        each = ", ".join(f"{auc:.4f}" for auc in aucs)
        baselines = " | ".join(f"{auc:.4f}" for auc in logistic_aucs(rows, test_rows))
        lines.append(f"| {name} | {test_rows:,} | {np.mean(aucs):.4f} | {each} | {baselines} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
