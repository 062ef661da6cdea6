"""Decides what a training job does: where it starts from, which rows it trains on, and which it holds out.

Everything that can be refused is refused here, before anything is written.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import Any

import torch

from features.columns.days import Days, describe_days
from features.config.spec_diff import differing_keys, spec_on_day
from features.io.locations import Location
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.store.maintenance.ownership import require_same_source
from features.store.manifest import Manifest
from features.store.staleness import stale_days
from features.store.store import Store
from features.store.suppression import last_finished_request
from features.store.verdicts import VerdictLog, describe_hold
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.checkpoint.records import CheckpointRecords
from trainer.config.pipeline import Pipeline
from trainer.config.sections.train import TrainSpec
from trainer.config.segments import Segment, TrainedDay, TrainingPhase, without_trained_rows
from trainer.config.sequences import with_steps
from trainer.data.delayed_labels import can_join, closing_on, maturing
from trainer.data.holdout import Division, TooEarly, cut_finder, divide, divide_by_split
from trainer.data.plan import order_of, stretches
from trainer.models.base import RankingModel
from trainer.models.building import build_model
from trainer.planning.start import StartOptions, origin_checkpoint, previous_checkpoint, rebuilt_days, unspoilt
from trainer.retrieval.checks import check_course

Manifests = Mapping[date, Manifest]
Vet = Callable[[Manifests, VerdictLog, list[Segment], bool], None]
"""Adds verdicts on the rows that a job is about to learn, given whether its model has learnt any before."""


@dataclass(frozen=True)
class TrainingPlan:
    pipeline: Pipeline
    """With the model's features, and their fitted values."""
    manifests: Manifests
    newest: Manifest
    previous: Checkpoint | None
    """To continue from."""
    origin: tuple[Location, Checkpoint] | None
    """To fine-tune from, with its folder."""
    record: Checkpoint
    """What the job's checkpoints begin as."""
    stretches: list[TrainingPhase]
    holdout: list[Segment]
    held: list[date]
    """The broken days that it stops short of."""
    forgotten: int = 0
    """The newest request to forget that had finished when the job began."""
    planned_at: float = field(default_factory=time.time)


def new_model(pipeline: Pipeline) -> RankingModel:
    """The dense part with its first weights."""
    with torch.random.fork_rng([]):
        torch.manual_seed(pipeline.train.seed)
        return build_model(pipeline.model, pipeline.tasks, pipeline.data, pipeline.path)


def definition_of(pipeline: Pipeline) -> dict[str, dict[str, Any]]:
    settings, model = pipeline.train, new_model(pipeline)
    return pipeline.model_inputs | {
        "model": pipeline.model.structure()
        | pipeline.tasks.definition()
        | ({"unused": pipeline.data.unused} if pipeline.data.unused else {})
        | model.config.definition(*model.free_options),
        "train": {"sparse_optimizer": settings.sparse_optimizer.type, "dense_optimizer": settings.dense_optimizer.type},
    }


def plan_training(pipeline: Pipeline, days: Days, beginning: StartOptions, vet: Vet | None) -> TrainingPlan:
    store, settings, source = Store(pipeline.data.store), pipeline.train, pipeline.data.source
    forgotten = last_finished_request(store.root)
    manifests, records = store.manifests(), CheckpointRecords.of(store, pipeline.data.name)
    require_same_source(pipeline.data, manifests)
    verdicts = VerdictLog.for_pipeline(store, pipeline.data)
    # A daily schedule goes through a gap as through any day.
    if days.start == days.end and days.end in {*source.gaps, *verdicts.bad_days(manifests)[1]}:
        days = Days(None, days.end)
    line = (
        [] if beginning.restart or beginning.init_from else unspoilt(records.ancestry(), verdicts, beginning.scheduled)
    )
    previous = previous_checkpoint(line, manifests, beginning.rewind, days)
    whole_history = line[0].whole_history if line else not (days.start or beginning.init_from)
    if line and whole_history and not days.start:
        days = Days(min(manifests, default=None), days.end)
    elif line and not previous:  # the same model, from its first day again
        days = Days(min(*line[0].started_days, days.start or date.max), days.end)
    origin = origin_checkpoint(store, beginning, pipeline) if beginning.init_from else None
    trained, inherited, mapped_on = dict[date, TrainedDay](), dict[date, TrainedDay](), None
    if previous:
        trained, inherited, mapped_on = previous.trained, previous.inherited, previous.map_day
    elif origin and origin[0].parent.parent.path == records.root.parent.path:  # it is of this store
        # Under an earlier day's map, it would lose the ids that came after that day.
        inherited, mapped_on = origin[1].seen_days, min(origin[1].map_day, max(manifests))
        if not rebuilt_days(origin[1], manifests, strictly=True) and (days.start or not settings.split):
            trained = {day: own for day, own in origin[1].trained.items() if day < (days.start or date.max)}
    mixed = len(pipeline.tasks.dues) > 1
    unfinished = [_resumed(previous.progress, settings, mixed)] if previous and previous.progress else []
    reached = trained | (unfinished[0].as_trained if unfinished else {})

    division, held = _divided(pipeline, store, manifests, verdicts, days, reached, vet)
    if pipeline.tasks.dues:
        division = _for_outcomes(division, pipeline, manifests, verdicts, reached)
    if (holdout := without_trained_rows(division.holdout, inherited)) != division.holdout:
        warn("the model that this one started from has trained on rows of the holdout, so those are left out of it.")
    if previous and division.train and settings.has_no_rate(previous.steps):
        raise RecmillError(
            f"After {previous.steps:,} steps the schedule has brought a rate down to 0, so new rows would teach "
            "nothing. Give it a `floor`, `restarts: true` or more `steps`."
        )
    planned = [*unfinished, *stretches(division.train, manifests, settings, mixed)]
    if not planned and not previous:
        raise RecmillError("That model has trained on all of these rows. To fine-tune on them, name them with --start.")
    if settings.mlperf and planned and (previous or origin or not holdout):
        raise RecmillError(
            "An MLPerf run begins with a new model, and needs a holdout. Add --restart, or --set train.mlperf=null."
        )
    training = sorted({segment.day for stretch in planned for segment in stretch.segments})
    read = sorted({*training, *(segment.day for segment in division.holdout)})
    newest = manifests[max([*read, *reached.keys() & manifests.keys()])]

    continued = previous or (line[0] if line else None)
    left_out = _left_out(pipeline, continued, training)
    pipeline = as_stored(pipeline, store, manifests, read, newest.day, left_out, for_model=True)
    front = new_model(pipeline).front
    if pipeline.retrieval:
        check_course(pipeline, manifests, planned, read)
    record = Checkpoint(
        definition=definition_of(pipeline),
        feature_order=list(pipeline.data.features),
        inputs=(front.fields, front.numbers),
        fit_fingerprints=pipeline.data.fit_fingerprints(),
        trained=trained,
        job_rows=beginning.rows_done,
        earlier_rows=previous.rows_to_carry(beginning.rows_done) if previous else 0,
        inherited=inherited,
        whole_history=whole_history,
        fine_tuned=previous.fine_tuned if previous else bool(origin),
        # A model from another store meets all of this one's ids at once, or it would lose those of later days.
        mapped_on=mapped_on or (training[-1] if origin else None),
        abandoned=previous.abandoned_on_resume(records.numbers()) if previous else [],
        lineage=previous.lineage if previous else max(records.numbers(), default=0) + 1,
    )
    if continued:
        require_continuity(continued, record.definition, record.feature_order)
    if previous:
        if (refitted := previous.refitted_tables(pipeline.data)) and not planned:
            raise RecmillError("The refit has reset tables, and there are no new rows to train them on. Add --restart.")
        if refitted:
            say(f"The refit changed what the rows of {', '.join(refitted)} mean, so they start afresh.")
    if late := [
        s.segments[-1].day
        for s in planned
        if previous and s is not previous.progress and s.segments[-1].day < previous.map_day
    ]:
        warn(f"{describe_days(late)} will be trained under newer maps, so ids that those lack are unknown.")
    _warn_of_days(manifests, days, read, previous)
    return TrainingPlan(pipeline, manifests, newest, previous, origin, record, planned, holdout, held, forgotten)


def _divided(
    pipeline: Pipeline,
    store: Store,
    manifests: Manifests,
    verdicts: VerdictLog,
    days: Days,
    reached: Mapping[date, TrainedDay],
    vet: Vet | None,
) -> tuple[Division, list[date]]:
    """Without the days that are set aside, and as if the store ended before the first broken one in its way."""

    def within(own: Days) -> Division:
        aside = verdicts.bad_days(manifests)[1]
        usable = {day: manifest for day, manifest in manifests.items() if day not in aside}
        if split := pipeline.split:
            return divide_by_split(usable, own, split, reached)
        return divide(usable, own, pipeline.train.holdout, pipeline.data.source.timezone, reached, cut_finder(store))

    division = within(days)
    if vet:
        vet(manifests, verdicts, division.train, bool(reached))
    broken, skipped = verdicts.bad_days(manifests)
    if any(segment.day in skipped for segment in division.train):  # vetting has found a declared gap broken
        division = within(days)
    if passed_over := [
        day for day in skipped if division.train and division.train[-1].day > day > max(reached, default=date.min)
    ]:
        say(f"Passing over {describe_days(passed_over)}, which is set aside.")
    if not (held := {segment.day: broken[segment.day] for segment in division.train if segment.day in broken}):
        return division, []
    last = min(held) - timedelta(1)
    try:
        division = within(Days(days.start if days.start and days.start <= last else None, last))
    except TooEarly:
        raise TooEarly(describe_hold(held)) from None
    warn(describe_hold(held))
    return division, list(held)


def _for_outcomes(
    division: Division,
    pipeline: Pipeline,
    manifests: Manifests,
    verdicts: VerdictLog,
    reached: Mapping[date, TrainedDay],
) -> Division:
    """The rows that mature must not bring back days that are bad, or from before the model began."""
    first, (broken, aside) = min([*reached, *(own.day for own in division.train)]), verdicts.bad_days(manifests)
    dues = pipeline.tasks.dues

    def narrowed(segment: Segment) -> Segment:
        days = (own.day for own in closing_on(segment, manifests, dues) if own.day != segment.day)
        return replace(segment, without=tuple(day for day in days if day < first or day in aside or day in broken))

    train, holdout = (list(map(narrowed, own)) for own in (division.train, division.holdout))
    pairs = [(own.day, segment.day) for segment in train for own in closing_on(segment, manifests, dues)]
    if not (pairs or reached):
        raise TooEarly(f"No window of {pipeline.tasks.main.label} has closed before the holdout. Build more days.")
    if gone := {day for day, closes in pairs if not can_join(manifests[day], manifests[closes])}:
        warn(f"{describe_days(list(gone))} has expired or was built otherwise, so its outcomes will not be learnt.")
    if spanned := {bad for bad in aside for day, closes in pairs if day < bad < closes}:
        warn(f"{describe_days(list(spanned))} is set aside, but its outcomes are in the labels of the days before it.")
    for segment in (*train, *holdout):
        list(maturing(segment, manifests, dues))  # raises if labels are yet to be filled in
    return Division(train, holdout)


def as_stored(
    pipeline: Pipeline,
    store: Store,
    manifests: Manifests,
    days: Sequence[date],
    newest: date,
    left_out: Sequence[str],
    for_model: bool,
) -> Pipeline:
    """The pipeline as of the day `newest`, with that day's fit. The days must have been built from just that."""
    data = with_steps(pipeline.data.as_of(newest).without(left_out), pipeline.model if for_model else None)
    wanted = pipeline.inputs_of(data, pipeline.model_labels if for_model else list(data.labels)) | {
        "source": data.data_spec()["source"]
    }
    wanted["fit"] = manifests[newest].input_spec_for(wanted)["fit"]
    for day in (*days, newest):
        found = manifests[day].input_spec_for(wanted) | {"source": manifests[day].spec["source"]}
        if changes := [key for key in differing_keys(found, spec_on_day(wanted, day)) if key != "source.keep"]:
            raise RecmillError(
                f"The pipeline has changed since {day} was built: {', '.join(changes)}.\n"
                "Run recmill fg with --rebuild, or give --start to leave older days out."
            )
    return replace(
        pipeline, data=data.with_fitted(store.read_fit(fit).values) if (fit := manifests[newest].fit) else data
    )


def require_continuity(previous: Checkpoint, definition: Mapping[str, Any], feature_order: list[str]) -> None:
    changes = differing_keys(previous.definition, definition)
    if changes := changes or ["the order of features"] * (previous.feature_order != feature_order):
        raise RecmillError(
            f"The pipeline has changed since checkpoint {previous.number} was trained: {', '.join(changes)}.\n"
            "Add --restart to train a new model, or --init-from with the pipeline's name to keep what still applies."
        )


def _resumed(stretch: TrainingPhase, settings: TrainSpec, mixed: bool) -> TrainingPhase:
    if order_of(settings, mixed) != stretch.order:
        say("The rows that were under way keep the seed, shuffle and negative_rate that they began with.")
    return replace(stretch, epochs=max(settings.epochs, stretch.epoch + bool(stretch.position)))


def _left_out(pipeline: Pipeline, previous: Checkpoint | None, training: list[date]) -> list[str]:
    """A feature with `since` is in a new model once there are rows to learn it from, and changes no older model."""
    names = previous.added_features(pipeline.data) if previous else pipeline.data.absent_on(training[-1])
    if names:
        warn(
            f"this model is without {', '.join(names)}. Once the store has that for days before the holdout, "
            f"--init-from {pipeline.data.name} takes it up, and so does --restart."
        )
    return names


def _warn_of_days(manifests: Manifests, days: Days, read: list[date], previous: Checkpoint | None) -> None:
    if stale := [day for day in stale_days(manifests) if day in read]:
        warn(f"the point-in-time features of {describe_days(stale)} are stale. recmill fg tells how to mend them.")
    if previous:
        first = min([*previous.started_days, *read])
        if left_out := [day for day, manifest in manifests.items() if day < first and manifest.rows]:
            say(f"The model began after {describe_days(left_out)}. To learn from them too, give --start or --restart.")
    elif expired := [day for day, manifest in manifests.items() if manifest.expired_rows and day in days]:
        warn(f"gc has removed the rows of {describe_days(expired)}, so the model begins after them.")
