"""Before scheduled training: puts every day that it is about to learn through the gates that have not seen it."""

from features.quality import judge_quality
from features.store import Store
from features.store.verdicts import Verdicts
from trainer.export.origin import lacking
from trainer.gate.contest import figures_of, usual_auc
from trainer.gate.rules import why_broken
from trainer.loop.checkpoint_records import CheckpointRecords
from trainer.segments import Segment, untrained
from trainer.serving.scorer import Scorer
from trainer.settings import MetricColumns, Pipeline
from trainer.tracking.registry import Registry


def vet(pipeline: Pipeline, quality: bool, signal: bool, days: list[Segment]) -> None:
    """Notes its verdicts in the store. The promotion gate sees only holdouts, and a job may learn other days too."""
    data, store = pipeline.data, Store(pipeline.data.store)
    manifests, verdicts = store.manifests(), Verdicts(store, data.name, data.source.gaps)
    days = [segment for segment in days if "person" not in verdicts.of(manifests[segment.day])]
    begun = bool(CheckpointRecords.of(store, data.name).numbers())
    for day in (segment.day for segment in days if quality):
        # A first model takes the history as it is: nobody is there yet to be held up for each odd day of it.
        if "quality" not in verdicts.of(manifests[day]) and (begun or day in verdicts.given):
            judge_quality(day, manifests, pipeline.quality, data, verdicts)

    registry = Registry(pipeline)
    if not (signal and days and (champion := registry.champion())):
        return
    export, usual = registry.export(champion), usual_auc(registry, champion)

    def unjudged(segment: Segment) -> bool:
        own = verdicts.of(manifests[segment.day]).get("signal")
        again = own is None or (own.finding == "broken" and own.champion != champion.number)
        return again and not lacking(export.record, [segment], manifests)

    new = untrained((Segment(s.day) for s in days if s.day >= min(export.record.trained)), export.record.trained)
    if usual is not None and (segments := list(filter(unjudged, new))):
        for day, score in figures_of(Scorer(export), store, manifests, segments, MetricColumns()).days.items():
            reason = why_broken(pipeline.promote, usual, score)
            verdicts.judge(manifests[day], "signal", [reason] if reason else [], champion.number)
