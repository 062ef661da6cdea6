"""Judges the days that the promotion gate has not seen in a holdout, or could not judge when it did."""

from collections.abc import Collection, Mapping, Sequence
from datetime import date, timedelta

from features.quality.gate import BASELINE_DAYS, check_day_quality, check_historical_days
from features.store.manifest import Manifest
from features.store.verdicts import VerdictLog
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, without_trained_rows
from trainer.export.source import missing_for_scoring
from trainer.gate.challenger_eval import evaluate_by_day, own_auc, usual_auc
from trainer.gate.rules import near_chance, why_broken
from trainer.serving.scorer import Scorer
from trainer.tracking.registry import Registry

SUSPECT_AUC, MOST_SUSPECTS = 0.55, 7


def vet(
    pipeline: Pipeline,
    manifests: Mapping[date, Manifest],
    verdicts: VerdictLog,
    days: list[Segment],
    begun: bool,
) -> None:
    """Before training learns these days. The verdicts go to the store."""
    days = [segment for segment in days if "person" not in verdicts.current(manifests[segment.day])]
    unseen = [segment.day for segment in days if "quality" not in verdicts.current(manifests[segment.day])]
    recent = days[-1].day - timedelta(BASELINE_DAYS) if begun and days else date.max
    watched = [day for day in unseen if day > recent or day in verdicts.by_day]
    check_historical_days(
        [day for day in unseen if day not in watched], manifests, pipeline.quality, pipeline.data, verdicts
    )
    for day in watched:
        check_day_quality(day, manifests, pipeline.quality, pipeline.data, verdicts)

    registry, unjudged = (
        Registry(pipeline),
        [Segment(s.day) for s in days if "signal" not in verdicts.current(manifests[s.day])],
    )
    if not (unjudged and (champion := registry.champion())):
        return
    record, usual = (export := registry.export(champion)).record, usual_auc(pipeline, verdicts, champion)
    new = without_trained_rows((each for each in unjudged if each.day >= min(record.trained)), record.trained)
    if usual is not None and (segments := [each for each in new if not missing_for_scoring(record, [each], manifests)]):
        for day, score in evaluate_by_day(pipeline, Scorer(export), manifests, segments).days.items():
            reason = why_broken(pipeline.promote, usual, score)
            verdicts.record_check(manifests[day], "signal", [reason] if reason else [], champion.number)


def vet_in_hindsight(
    pipeline: Pipeline,
    manifests: Mapping[date, Manifest],
    verdicts: VerdictLog,
    learnt: Collection[date],
    sound: Sequence[Segment],
) -> None:
    """For the time before there is a champion with any skill.

    A version that was near chance on its own holdout, but does well on these `sound` rows, had a broken holdout.
    """
    registry, rules = Registry(pipeline), pipeline.promote
    unjudged = {
        d for d in learnt if d in manifests and not verdicts.current(manifests[d]).keys() & {"signal", "person"}
    }
    for version in registry.versions(limit=MOST_SUSPECTS):
        if (
            version.tags.get("holdout_to") not in list(map(str, unjudged))
            or (own_auc(registry, version) or 1) > SUSPECT_AUC
        ):
            continue
        record = (export := registry.export(version)).record
        suspects, others = (
            [each for each in record.holdout if each.day in unjudged],
            without_trained_rows(sound, record.trained),
        )
        if others and not missing_for_scoring(record, [*suspects, *others], manifests):
            then, now = (evaluate_by_day(pipeline, Scorer(export), manifests, own) for own in (suspects, others))
            for day, score in then.days.items() if not near_chance(rules, 1, now.overall) else ():
                if reason := why_broken(rules, now.overall.auc, score, who=f"version {version.number}"):
                    verdicts.record_check(manifests[day], "signal", [reason], version.number)
