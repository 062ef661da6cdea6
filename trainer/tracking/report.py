"""A run's plots, and one page that has them with its main figures."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from matplotlib.figure import Figure

from features.runtime.console import plural
from features.runtime.sizes import size_text
from trainer.config.sections.tasks import AT_K, METRICS
from trainer.config.tasks import Tasks
from trainer.tracking import plots

MOST_ROWS = 1_000_000
SHOWN = METRICS | {"binary": ("auc", "gauc", "pr_auc", "logloss", "ne", "calibration")}
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #222; max-width: 1180px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px; margin-bottom: 0 } h2 { font-size: 15px; margin: 22px 0 6px } p { color: #555; margin: 4px 0 }
table { border-collapse: collapse; margin-bottom: 8px } th, td { padding: 2px 18px 2px 0; text-align: right }
th { color: #777; font-weight: 500; border-bottom: 1px solid #ddd } th:first-child, td:first-child { text-align: left }
img { max-height: 270px; max-width: 100%; vertical-align: top }
img.importance, img.selection { max-height: none; width: 371px }
"""


@dataclass(frozen=True)
class Findings:
    title: str
    summary: str
    tasks: Tasks
    scored: Mapping[str, Any]
    """As `recmill train` gives them."""
    scores: Path | None
    losses: Sequence[tuple[int, float]]
    health: Mapping[date, Mapping[str, Mapping[str, Any]]]
    importance: Mapping[str, float]
    sharding: Mapping[str, Mapping[str, Any]]


def write_report(folder: Path, found: Findings) -> list[Path]:
    """The page, and then each plot."""
    figures: dict[str, Figure] = {}
    if found.scores and "auc" in found.scored["metrics"]:
        labels, scores = _some_rows(found.scores, found.tasks)
        if 0 < labels.sum() < len(labels):
            figures |= {
                "roc_and_pr": plots.roc_and_pr(labels, scores),
                "calibration": plots.calibration(labels, scores),
            }
    if found.losses:
        lead = found.tasks.main.lead
        figures["learning"] = plots.learning(found.losses, found.scored["days"], lead if found.tasks.main.k else "auc")
    if found.importance:
        figures["importance"] = plots.ranking(
            found.importance, "Permutation importance", "AUC lost when it is shuffled"
        )
    if chances := found.scored.get("selection"):
        figures["selection"] = plots.ranking(chances, "Variational dropout", "chance of being kept")
    if found.health and found.health[max(found.health)]:
        figures["zch_churn"] = plots.zch_churn(found.health)
    images = {}
    for name, figure in figures.items():
        figure.savefig(content := io.BytesIO(), format="png")
        (folder / f"{name}.png").write_bytes(content.getvalue())
        encoded = base64.b64encode(content.getvalue()).decode()
        images[name] = f'<img class="{name}" alt="{name}" src="data:image/png;base64,{encoded}">'
    (folder / "report.html").write_text(_page(found, images), "utf-8")
    return [folder / "report.html", *(folder / f"{name}.png" for name in images)]


def _some_rows(path: Path, tasks: Tasks) -> tuple[np.ndarray, np.ndarray]:
    """The labels and scores of those that count for the main task."""
    file, own = pq.ParquetFile(path), [name for name in tasks.main.columns if name not in tasks.dues]
    stored = [
        f"input_{name}" if f"input_{name}" in file.schema.names and name.startswith("score") else name for name in own
    ]
    stride, parts = -(-file.metadata.num_rows // MOST_ROWS), []
    for batch in file.iter_batches(columns=[*stored, "score"]):
        rows = pa.table({name: batch[column] for name, column in zip(own, stored, strict=True)})
        parts.append([tasks.main.labels(rows)[::stride].copy(), batch["score"].to_numpy()[::stride].copy()])
    labels, chances = map(np.concatenate, zip(*parts, strict=True))
    return labels[~np.isnan(labels)], chances[~np.isnan(labels)]


def _page(found: Findings, images: Mapping[str, str]) -> str:
    metrics, newest = found.scored["metrics"], found.health[max(found.health)] if found.health else {}
    shown = (
        ["auc", "logloss", "calibration"] if found.tasks.main.loss.kind == "binary" else found.tasks.main.reported[:2]
    )
    slices = [
        _table([name, "rows", *shown], ([value, own["rows"], *map(own.get, shown)] for value, own in values.items()))
        for name, values in found.scored["slices"].items()
    ]
    tables = (
        [
            name,
            own["sharding"],
            size_text(sum(own["bytes"])),
            *(newest.get(name, {}).get(key) for key in ("size", "occupancy", "unknown_share")),
        ]
        for name, own in found.sharding.items()
    )
    holdout = _by_k(found.scored) if found.tasks.main.k else _by_task(found.tasks, metrics, found.scored["eval_rows"])
    sections = {
        "Holdout": [holdout, images.get("roc_and_pr"), images.get("calibration"), *slices] if metrics else [],
        "Training": [images.get("learning"), images.get("importance"), images.get("selection")],
        "Tables": [
            images.get("zch_churn"),
            _table(["table", "sharding", "memory", "ZCH rows", "occupancy", "unknown share"], tables),
        ],
    }
    body = "".join(f"<h2>{title}</h2>{''.join(filter(None, parts))}" for title, parts in sections.items() if any(parts))
    head = f'<!doctype html><meta charset="utf-8"><title>{escape(found.title)}</title><style>{STYLE}</style>'
    return f"{head}<h1>{escape(found.title)}</h1><p>{escape(found.summary)}</p>{body}"


def _by_task(tasks: Tasks, metrics: Mapping[str, float], rows: int) -> str:
    found = {
        task.name: {name: metrics.get(tasks.named(name, task)) for name in SHOWN[task.loss.kind]} for task in tasks
    }
    names = list(dict.fromkeys(name for own in found.values() for name, value in own.items() if value is not None))
    table = _table(["task", *names], ([task, *map(own.get, names)] for task, own in found.items()))
    return f"<p>{plural(rows, 'row')}. The plots are of {escape(tasks.main.name)}.</p>{table}"


def _by_k(scored: Mapping[str, Any]) -> str:
    metrics, export, names = scored["metrics"], scored["export"], [*AT_K, "popular_recall", "popular_ndcg"]
    ks = [name.removeprefix("recall_at_") for name in metrics if name.startswith("recall_at_")]
    table = _table(["k", *names], ([k, *(metrics[f"{name}_at_{k}"] for name in names)] for k in ks))
    index = f"The index has {plural(int(export['items']), 'item')}, and a recall of {export['index_recall']:.3f}."
    return f"<p>{plural(scored['eval_rows'], 'row')}, against the whole catalogue. {index}</p>{table}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return (
            f"{value:.4f}"
            if isinstance(value, float)
            else f"{value:,}"
            if isinstance(value, int)
            else escape(value or "")
        )

    lines = [
        "".join(f"<th>{escape(each)}</th>" for each in headings),
        *("".join(f"<td>{cell(v)}</td>" for v in row) for row in rows),
    ]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
