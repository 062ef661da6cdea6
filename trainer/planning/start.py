"""The checkpoint that a training job begins from."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

from features.columns.days import Days, describe_days
from features.io.locations import Location
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.store.manifest import Manifest
from features.store.store import Store
from features.store.verdicts import VerdictLog
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.checkpoint.records import CheckpointRecords
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, without_trained_rows

Manifests = Mapping[date, Manifest]


@dataclass(frozen=True)
class StartOptions:
    """By default a job continues from the newest checkpoint."""

    restart: bool = False
    rewind: bool = False
    init_from: str | None = None
    fresh_optimizer: bool = False
    scheduled: bool = False
    """Then a first day that is all holdout, or a day that a later one has overtaken, leaves nothing to do."""
    vetted: bool = False
    """Whether the gates judge the days before they are learnt."""
    rows_done: int = 0
    """By this command, before it lost a process and went back to its newest checkpoint."""


def unspoilt(line: list[Checkpoint], verdicts: VerdictLog, may_restart: bool) -> list[Checkpoint]:
    """From the newest checkpoint that has learnt no rows which have since been found broken, or excluded."""

    def bad_days(record: Checkpoint) -> list[date]:
        return [day for day, own in record.seen_days.items() if verdicts.rejection(day, own.content)]

    if not line or not (days := bad_days(line[0])):
        return line
    problem = f"Checkpoint {line[0].number} has learnt from {describe_days(days)}, which is broken or excluded"
    if not (sound := [record for record in line if not bad_days(record)]):
        if may_restart:  # the gate still judges what comes of it
            warn(f"{problem}, and none from before is left. So a new model begins.")
            return []
        raise RecmillError(f"{problem}, and none from before is left. Add --restart, or accept the day.")
    say(f"{problem}. Going back to checkpoint {sound[0].number}.")
    return sound


def rebuilt_days(record: Checkpoint, manifests: Manifests, strictly: bool = False) -> list[date]:
    """The days of which it has learnt other rows than the store has. `strictly`, also those that the store lacks."""
    return [
        day
        for day, done in record.started_days.items()
        if (manifests[day].content_fingerprint != done.content if day in manifests else strictly)
    ]


def previous_checkpoint(line: list[Checkpoint], manifests: Manifests, rewind: bool, days: Days) -> Checkpoint | None:
    """The newest, or one from before the days that have changed since they were learnt. None begins a new model.

    Without `rewind`, it goes back only for days whose input changed: --rebuild and --refit leave the model alone.
    A job for earlier days does not go back either, as it would not get as far as the model is.
    """
    if not line:
        return None
    newest = line[0]
    catches_up = not days.end or days.end >= max(newest.started_days)

    def to_learn_again(record: Checkpoint) -> list[date]:
        changed = rebuilt_days(record, manifests)
        return [day for day in changed if rewind or (catches_up and not manifests[day].job.rebuild)]

    def unreadable(record: Checkpoint) -> list[date]:
        under_way = record.progress.as_trained if record.progress else {}
        return [day for day in rebuilt_days(record, manifests, strictly=True) if day in under_way]

    if not (changed := sorted({*rebuilt_days(newest, manifests), *unreadable(newest)})):
        return newest
    expired = [Segment(day) for day in newest.started_days if day in manifests and manifests[day].expired_rows]
    usable = [record for record in line if not unreadable(record) and not without_trained_rows(expired, record.trained)]
    chosen = min(usable, key=lambda record: len(to_learn_again(record)), default=None)
    problem = f"the model learnt from other rows of {describe_days(changed)} than the store now has"
    if not chosen or to_learn_again(chosen):
        may_restart = rewind or to_learn_again(newest)
        if may_restart and not (expired or newest.fine_tuned or newest.inherited):
            say(f"No checkpoint is from before {changed[0]}, which has changed, so the model is trained anew.")
            return None
        if rewind or not chosen:
            raise RecmillError(
                f"Cannot {'rewind' if rewind else 'go on'}: {problem}. No checkpoint from before that is left with "
                "the days since, so only --restart or --init-from can learn them."
            )
    if chosen is not newest:
        say(f"Going back to checkpoint {chosen.number}, as {describe_days(changed)} has changed since it was learnt.")
    if left := rebuilt_days(chosen, manifests):
        fix = "Only --restart or --init-from can" if to_learn_again(chosen) else "--rewind goes back to"
        warn(f"the model learnt from other rows of {describe_days(left)} than the store now has. {fix} learn them.")
    return chosen


def origin_checkpoint(store: Store, beginning: StartOptions, pipeline: Pipeline) -> tuple[Location, Checkpoint]:
    name, at, number = str(beginning.init_from).rpartition("@")
    name, number = (name, number) if at and number.isalnum() else (str(beginning.init_from), "latest")
    records = CheckpointRecords(Location.of(name)) if "/" in name else CheckpointRecords.of(store, name)
    record, ours = records.find(number, pipeline.train), pipeline.train.sparse_optimizer.type
    if not beginning.fresh_optimizer and (theirs := record.definition["train"]["sparse_optimizer"]) != ours:
        raise RecmillError(
            f"That model's sparse optimizer is {theirs}, and this one's is {ours}. Add --fresh-optimizer."
        )
    learnt = record.definition["model"].get("tasks") or [[name] for name in list(record.definition["labels"])[:1]]
    before, now = [name for name, *_ in learnt], list(pipeline.tasks.outputs)
    if any(name in before and before.index(name) != place for place, name in enumerate(now)):
        raise RecmillError(
            f"That model's tasks are {', '.join(before)}, and each has its own weights. Keep them in their places, and "
            "add new ones after them. Or use --restart."
        )
    return records.root / record.folder, record
