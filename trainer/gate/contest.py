"""Scores registered versions on stored rows, for the gate."""

from collections.abc import Mapping, Sequence
from datetime import date

from features.store import Store
from features.store.manifest import Manifest
from trainer.data.rows import StoredRows
from trainer.examples import binary_labels
from trainer.gate.rules import DayScore, Figures
from trainer.metrics.binary import BinaryMetrics
from trainer.metrics.report import SLICE_BINS, Report
from trainer.metrics.scoring import BATCH
from trainer.segments import Segment
from trainer.serving.scorer import Scorer
from trainer.settings import MetricColumns
from trainer.tracking.registry import Registry, Version


def figures_of(
    scorer: Scorer, store: Store, manifests: Mapping[date, Manifest], segments: Sequence[Segment], wanted: MetricColumns
) -> Figures:
    """Through the model's own maps."""
    rows = StoredRows(store, manifests, scorer.features, scorer.record.label)
    report, days = Report([rows.label], wanted), {}
    for segment in segments:
        own, positives = BinaryMetrics(SLICE_BINS), 0
        for batch in rows.batches([segment], report.columns, scorer.maps, BATCH):
            logits, labels = scorer.logits(batch.examples), binary_labels(batch.others, rows.label)
            report.add(batch.others, {rows.label: logits})
            own.add(labels, logits)
            positives += int(labels.sum())
        days[segment.day] = DayScore(own.result().get("auc"), positives, own.rows - positives)
    found = report.result()
    return Figures(found["metrics"], found["eval_rows"], found["slices"], days, sum(d.positives for d in days.values()))


def usual_auc(registry: Registry, version: Version) -> float | None:
    """What it had on rows that were new to it."""
    logged = registry.metrics(version)
    return logged.get("auc", logged.get("export_auc"))
