"""Scores registered versions on stored rows, for the gate."""

from collections.abc import Mapping, Sequence
from datetime import date

from features.store import Store
from features.store.manifest import Manifest
from features.store.verdicts import Verdicts
from trainer.data.rows import StoredRows
from trainer.examples import binary_labels
from trainer.gate.champions import former_champions
from trainer.gate.rules import DayScore, Figures
from trainer.metrics.binary import BinaryMetrics
from trainer.metrics.report import SLICE_BINS, Report
from trainer.metrics.scoring import BATCH
from trainer.segments import Segment
from trainer.serving.scorer import Scorer
from trainer.settings import MetricColumns, Pipeline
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
            logits, labels = scorer.logits(batch.packed.examples()), binary_labels(batch.others, rows.label)
            report.add(batch.others, {rows.label: logits})
            own.add(labels, logits)
            positives += int(labels.sum())
        days[segment.day] = DayScore(own.result().get("auc"), positives, own.rows - positives)
    found = report.result()
    return Figures(found["metrics"], found["eval_rows"], found["slices"], days, sum(d.positives for d in days.values()))


def own_auc(registry: Registry, version: Version) -> float | None:
    """What it had on its own holdout."""
    logged = registry.metrics(version)
    return logged.get("auc", logged.get("export_auc"))


def usual_auc(pipeline: Pipeline, verdicts: Verdicts, champion: Version) -> float | None:
    """What sound data gives: the champion's own AUC, or if its holdout was broken, a former champion's.

    None if that is near chance too. Such a model cannot tell a broken day.
    """
    registry = Registry(pipeline)
    broken = {str(day) for day, given in verdicts.given.items() if any(each.finding == "broken" for each in given)}
    for version in (champion, *former_champions(registry)):
        if version.tags.get("holdout_to") not in broken:
            auc = own_auc(registry, version)
            return auc if auc and auc > 0.5 + (pipeline.promote.chance_margin or 0) else None
    return None
