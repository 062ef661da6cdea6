"""The checkpoint that a training job begins from."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

from features.console import say, warn
from features.errors import RecmillError
from features.locations import Location
from features.store import Store
from features.store.manifest import Manifest
from features.store.verdicts import Verdicts
from features.times import describe_days
from trainer.loop.checkpoint_records import Checkpoint, CheckpointRecords
from trainer.segments import Segment, untrained
from trainer.settings import Pipeline

Manifests = Mapping[date, Manifest]


@dataclass(frozen=True)
class Beginning:
    """By default a job continues from the newest checkpoint."""

    restart: bool = False
    rewind: bool = False
    init_from: str | None = None
    fresh_optimizer: bool = False
    scheduled: bool = False
    """Then a first day that is all holdout, or a day that a later one has overtaken, leaves nothing to do."""
    vets_quality: bool = False
    vets_signal: bool = False
    rows_done: int = 0
    """By this command, before it lost a process and went back to its newest checkpoint."""


def unspoilt(line: list[Checkpoint], verdicts: Verdicts, may_restart: bool) -> list[Checkpoint]:
    """From the newest checkpoint that has learnt no rows which have since been found broken, or excluded."""

    def bad_days(record: Checkpoint) -> list[date]:
        return [day for day, own in record.seen.items() if verdicts.against(day, own.content)]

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
        for day, done in record.reached.items()
        if (manifests[day].content_fingerprint != done.content if day in manifests else strictly)
    ]


def previous_checkpoint(line: list[Checkpoint], manifests: Manifests, rewind: bool) -> Checkpoint | None:
    if not line:
        return None
    newest = line[0]
    under_way = newest.progress.as_trained if newest.progress else {}
    unreadable = [day for day in rebuilt_days(newest, manifests, strictly=True) if day in under_way]
    if not (rebuilt := sorted({*rebuilt_days(newest, manifests), *unreadable})):
        return newest
    expired = [day for day in newest.reached if day in manifests and manifests[day].expired_rows]

    def can_go_on(record: Checkpoint) -> bool:
        lost = untrained(map(Segment, expired), record.trained)
        return not lost and not rebuilt_days(record, manifests, strictly=bool(record.progress))

    sound = next(filter(can_go_on, line), None)
    if rewind and sound:
        say(f"Rewinding to checkpoint {sound.number}, from before {describe_days(rebuilt)}.")
        return sound
    fix = (
        f"--rewind goes back to checkpoint {sound.number}, from before that, and trains again from there."
        if sound
        else "No checkpoint from before that is left with the days since, so only --restart can learn anew."
    )
    problem = f"the model learnt from other rows of {describe_days(rebuilt)} than the store now has"
    if rewind or unreadable:
        raise RecmillError(f"Cannot {'rewind' if rewind else 'go on'}: {problem}. {fix}")
    warn(f"{problem}. {fix}")
    return newest


def origin_checkpoint(store: Store, beginning: Beginning, pipeline: Pipeline) -> tuple[Location, Checkpoint]:
    name, at, number = str(beginning.init_from).rpartition("@")
    name, number = (name, number) if at and number.isalnum() else (str(beginning.init_from), "latest")
    records = CheckpointRecords(Location.of(name)) if "/" in name else CheckpointRecords.of(store, name)
    record, ours = records.named(number, pipeline.train), pipeline.train.sparse_optimizer.type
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
