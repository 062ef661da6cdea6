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
import pyarrow.parquet as pq
from matplotlib.figure import Figure

from features.sizes import in_bytes
from trainer.tracking import plots

MOST_ROWS = 1_000_000
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #222; max-width: 1180px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px; margin-bottom: 0 } h2 { font-size: 15px; margin: 22px 0 6px } p { color: #555; margin: 4px 0 }
table { border-collapse: collapse; margin-bottom: 8px } th, td { padding: 2px 18px 2px 0; text-align: right }
th { color: #777; font-weight: 500; border-bottom: 1px solid #ddd } th:first-child, td:first-child { text-align: left }
img { max-height: 270px; max-width: 100%; vertical-align: top } img.importance { max-height: none; width: 371px }
"""


@dataclass(frozen=True)
class Findings:
    title: str
    summary: str
    label: str
    scored: Mapping[str, Any]
    """As `recmill train` gives them."""
    scores: Path
    losses: Sequence[tuple[int, float]]
    health: Mapping[date, Mapping[str, Mapping[str, Any]]]
    importance: Mapping[str, float]
    sharding: Mapping[str, Mapping[str, Any]]


def write_report(folder: Path, found: Findings) -> list[Path]:
    """The page, and then each plot."""
    figures: dict[str, Figure] = {}
    if "auc" in found.scored["metrics"]:
        labels, scores = _some_rows(found.scores, found.label)
        if 0 < labels.sum() < len(labels):
            figures |= {
                "roc_and_pr": plots.roc_and_pr(labels, scores),
                "calibration": plots.calibration(labels, scores),
            }
    if found.losses:
        figures["learning"] = plots.learning(found.losses, found.scored["days"])
    if found.importance:
        figures["importance"] = plots.importance(found.importance)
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


def _some_rows(scores: Path, label: str) -> tuple[np.ndarray, np.ndarray]:
    file, columns = pq.ParquetFile(scores), ["input_score" if label == "score" else label, "score"]
    stride = -(-file.metadata.num_rows // MOST_ROWS)
    parts = [
        [batch[name].to_numpy()[::stride].copy() for name in columns] for batch in file.iter_batches(columns=columns)
    ]
    labels, chances = map(np.concatenate, zip(*parts, strict=True))
    return labels, chances


def _page(found: Findings, images: Mapping[str, str]) -> str:
    metrics, newest = found.scored["metrics"], found.health[max(found.health)] if found.health else {}
    main = [name for name in ("auc", "gauc", "pr_auc", "logloss", "ne", "calibration") if name in metrics]
    shown = ["auc", "logloss", "calibration"]
    slices = [
        _table([name, "rows", *shown], ([value, own["rows"], *map(own.get, shown)] for value, own in values.items()))
        for name, values in found.scored["slices"].items()
    ]
    tables = (
        [
            name,
            own["sharding"],
            in_bytes(sum(own["bytes"])),
            *(newest.get(name, {}).get(key) for key in ("size", "occupancy", "unknown_share")),
        ]
        for name, own in found.sharding.items()
    )
    holdout = _table(["rows", *main], [[found.scored["eval_rows"], *(metrics[name] for name in main)]])
    sections = {
        "Holdout": [holdout, images.get("roc_and_pr"), images.get("calibration"), *slices] if metrics else [],
        "Training": [images.get("learning"), images.get("importance")],
        "Tables": [
            images.get("zch_churn"),
            _table(["table", "sharding", "memory", "ZCH rows", "occupancy", "unknown share"], tables),
        ],
    }
    body = "".join(f"<h2>{title}</h2>{''.join(filter(None, parts))}" for title, parts in sections.items() if any(parts))
    head = f'<!doctype html><meta charset="utf-8"><title>{escape(found.title)}</title><style>{STYLE}</style>'
    return f"{head}<h1>{escape(found.title)}</h1><p>{escape(found.summary)}</p>{body}"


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
