"""Scores registered versions on stored rows, for the gate."""

from collections.abc import Mapping, Sequence
from datetime import date

from features.store.manifest import Manifest
from features.store.verdicts import VerdictLog
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment
from trainer.evaluation.base import EvalData, EvalModel, MetricRequest
from trainer.evaluation.evaluate import evaluate
from trainer.evaluation.result import EvalResult
from trainer.gate.champions import former_champions
from trainer.serving.scorer import Scorer
from trainer.tracking.registry import Registry, Version


def evaluate_by_day(
    pipeline: Pipeline, scorer: Scorer, manifests: Mapping[date, Manifest], segments: Sequence[Segment]
) -> EvalResult:
    """Returns a version's plain metrics on these rows, and its AUC on each of their days."""
    return evaluate(EvalModel.of(scorer), EvalData(pipeline, manifests, segments), MetricRequest(by_day=True))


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
