"""Scores registered versions on stored rows, for the gate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date

import numpy as np

from features.store.manifest import Manifest
from features.store.store import Store
from features.store.verdicts import VerdictLog
from trainer.config.pipeline import MetricColumns, Pipeline
from trainer.config.segments import Segment
from trainer.data.rows import StoredRows
from trainer.gate.baseline import ConstantBaselines, PopularityBaseline
from trainer.gate.champions import former_champions
from trainer.gate.rules import DayScore, Figures
from trainer.metrics.binary import BinaryMetrics
from trainer.metrics.report import SLICE_BINS, Report
from trainer.retrieval.evaluation import score_export
from trainer.serving.scorer import Scorer
from trainer.tracking.registry import Registry, Version


def figures_of(
    scorer: Scorer,
    store: Store,
    manifests: Mapping[date, Manifest],
    segments: Sequence[Segment],
    wanted: MetricColumns,
    baselines: ConstantBaselines | None = None,
) -> Figures:
    """Through the model's own maps. With `baselines`, its losses are also measured against a constant's."""
    rows = StoredRows(store, manifests, scorer.features, scorer.record.label)
    tasks, days = scorer.tasks, {}
    report, rows.expected = Report(tasks, wanted), {segment.day for segment in segments}
    columns = [*report.columns, *(baselines.columns if baselines else ())]
    for segment in segments:
        own, positives = BinaryMetrics(SLICE_BINS), 0
        for batch in rows.batches([segment], columns, scorer.maps, scorer.layout.scoring_batch_size):
            logits, labels = tasks.logits(scorer.outputs(batch.packed.unpack())), tasks.main.labels(batch.others)
            report.add(batch.others, logits)
            if baselines:
                baselines.add(batch.others, logits)
            if tasks.main.loss.kind == "binary":
                counted = ~np.isnan(labels)
                own.add(labels[counted], logits[tasks.main.name][counted])
                positives += int(labels[counted].sum())
        days[segment.day] = DayScore(own.result().get("auc"), positives, own.rows - positives)
    return replace(figures_in(report, days), constants=baselines.result() if baselines else {})


def figures_in(report: Report, days: Mapping[date, DayScore]) -> Figures:
    found, tasks = report.result(), report.tasks
    leads = {task.name: (task.lead, found["metrics"].get(tasks.named(task.lead, task))) for task in tasks}
    return Figures(found["metrics"], found["eval_rows"], found["slices"], days, leads)


def retrieval_figures(
    pipeline: Pipeline, scorer: Scorer, store: Store, manifests: Mapping[date, Manifest], segments: Sequence[Segment]
) -> Figures:
    task, recalls = pipeline.tasks.main, list[tuple[float, float]]()
    found = score_export(pipeline, scorer, store, manifests, segments, recalls=recalls)
    return Figures(
        found["metrics"],
        found["eval_rows"],
        leads={task.name: (task.lead, found["metrics"].get(task.lead))},
        popularity=PopularityBaseline.of(*np.array(recalls).T) if recalls else None,
    )


def own_auc(registry: Registry, version: Version) -> float | None:
    """What it had on its own holdout."""
    logged = registry.metrics(version)
    return logged.get("auc", logged.get("export_auc"))


def usual_auc(pipeline: Pipeline, verdicts: VerdictLog, champion: Version) -> float | None:
    """What sound data gives: the champion's own AUC, or if its holdout was broken, a former champion's.

    None if that is near chance too. Such a model cannot tell a broken day.
    """
    registry = Registry(pipeline)
    broken = {str(day) for day, given in verdicts.by_day.items() if any(each.finding == "broken" for each in given)}
    for version in (champion, *former_champions(registry)):
        if version.tags.get("holdout_to") not in broken:
            auc = own_auc(registry, version)
            return auc if auc and auc > 0.5 + (pipeline.promote.chance_margin or 0) else None
    return None
