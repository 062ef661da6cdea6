"""Groups the segments that a job trains on into phases, each of which has one set of ZCH maps."""

from collections.abc import Mapping
from datetime import date

from features.store.manifest import Manifest
from trainer.config.sections.train import TrainSpec
from trainer.config.segments import ReadOrder, Segment, TrainingPhase


def read_order(settings: TrainSpec, mixed: bool = False) -> ReadOrder:
    """Returns the order that the settings ask for.

    Pass `mixed` if a day's rows are due for different tasks. They are then shuffled, or each task would forget while
    the others learn.
    """
    return ReadOrder(settings.seed, settings.shuffled or mixed, settings.shuffle_days, settings.negative_rate)


def plan_phases(
    segments: list[Segment], manifests: Mapping[date, Manifest], settings: TrainSpec, mixed: bool = False
) -> list[TrainingPhase]:
    """Returns a phase for each day, or one for all of them if they are shuffled, repeated or split."""

    def phase_of(group: list[Segment]) -> TrainingPhase:
        contents = [manifests[segment.day].content_fingerprint for segment in group]
        return TrainingPhase(group, contents, read_order(settings, mixed), settings.epochs)

    if segments and (settings.shuffled or settings.epochs > 1 or settings.split):
        return [phase_of(segments)]
    return [phase_of([segment]) for segment in segments]
