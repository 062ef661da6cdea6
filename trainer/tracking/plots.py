"""A run's pictures. Each is a function of plain figures."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

GREY = "#999999"
MOST_TABLES, MOST_FEATURES = 8, 25


def _figure(*titles: str, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    figure = Figure((4.4 * len(titles), height), 100, layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
        panel.grid(alpha=0.25)
    return figure, panels


def _by_day(panel: Axes, days: Sequence[date]) -> None:
    if (max(days) - min(days)).days < 5:
        panel.set_xticks(sorted(set(days)), [f"{day:%b %d}" for day in sorted(set(days))])
    else:
        panel.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def calibration(labels: np.ndarray, scores: np.ndarray) -> Figure:
    figure, (panel,) = _figure("Calibration")
    groups = np.array_split(np.argsort(scores), min(20, max(1, len(scores) // 100)))
    predicted, observed = (np.array([each[own].mean() for own in groups]) for each in (scores, labels))
    errors = 2 * np.sqrt(observed * (1 - observed) / [len(own) for own in groups])
    top = max(predicted.max(), observed.max())
    panel.plot([0, top], [0, top], "--", color=GREY, linewidth=1)
    panel.errorbar(predicted, observed, errors, fmt="o-", markersize=3, linewidth=1)
    panel.set(xlabel="predicted", ylabel="observed, ± 2 standard errors")
    return figure


def roc_and_pr(labels: np.ndarray, scores: np.ndarray) -> Figure:
    figure, (roc, pr) = _figure("ROC", "Precision and recall")
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))  # rows of one score go together
    ends = ends[np.unique(np.linspace(0, len(ends) - 1, 1000).astype(int))]
    hits, positives = labels[order].cumsum(dtype=np.float64)[ends], labels.sum(dtype=np.float64)
    roc.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
    roc.plot(np.append(0, (ends + 1 - hits) / (len(labels) - positives)), np.append(0, hits / positives))
    roc.set(xlabel="false positive rate", ylabel="true positive rate")
    pr.axhline(positives / len(labels), linestyle="--", color=GREY, linewidth=1)
    pr.plot(hits / positives, hits / (ends + 1))
    pr.set(xlabel="recall", ylabel="precision", ylim=(0, 1.02))
    return figure


def learning(losses: Sequence[tuple[int, float]], days: Sequence[Mapping[str, Any]], metric: str) -> Figure:
    scored = [(date.fromisoformat(each["day"]), each[metric]) for each in days if metric in each]
    title = f"{'AUC' if metric == 'auc' else metric} on each day, before learning it"
    figure, (by_step, *by_day) = _figure("Training loss", *[title] * bool(scored))
    by_step.plot(*zip(*losses, strict=True), linewidth=1)
    by_step.set(xlabel="step")
    for panel in by_day:
        panel.plot(*zip(*scored, strict=True), "o-", markersize=3, linewidth=1)
        _by_day(panel, [day for day, _ in scored])
    return figure


def zch_churn(health: Mapping[date, Mapping[str, Mapping[str, Any]]]) -> Figure:
    """Of the tables with the most evictions."""
    figure, panels = _figure("Rows occupied", "Rows admitted (solid) and evicted (dashed)", "Ids without a row")
    tables = {
        table: [(day, own[table]) for day, own in health.items() if table in own] for table in health[max(health)]
    }
    busiest = sorted(tables, key=lambda table: -sum(own["evicted"] / own["size"] for _, own in tables[table]))
    for number, table in enumerate(busiest[:MOST_TABLES]):
        days, figures = zip(*tables[table], strict=True)
        style: dict[str, Any] = {"color": f"C{number}", "linewidth": 1.2, "marker": "o", "markersize": 2}
        panels[0].plot(days, [own["occupancy"] for own in figures], label=table, **style)
        panels[1].plot(days, [own["admitted"] / own["size"] for own in figures], **style)
        panels[1].plot(days, [own["evicted"] / own["size"] for own in figures], linestyle="--", **style)
        panels[2].plot(days, [own["unknown_share"] or 0 for own in figures], **style)
    for panel in panels:
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.set_ylim(bottom=0)
        _by_day(panel, list(health))
    panels[0].legend(fontsize=8, frameon=False)
    return figure


def ranking(features: Mapping[str, float], title: str, measure: str) -> Figure:
    names = list(features)[:MOST_FEATURES]
    figure, (panel,) = _figure(title, height=max(3.2, 0.9 + 0.2 * len(names)))
    panel.barh(names[::-1], [features[name] for name in names[::-1]])
    panel.set(xlabel=measure)
    return figure
