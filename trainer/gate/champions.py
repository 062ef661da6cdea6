"""The champion alias, the former champions that it can be rolled back to, and `recmill rollback`."""

from collections.abc import Collection
from contextlib import suppress
from datetime import date
from typing import Any

from features.columns.days import describe_days
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.store.store import Store
from features.store.verdicts import VerdictLog
from trainer.checkpoint.records import CheckpointRecords
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, without_trained_rows
from trainer.forgetting.versions import clean_version
from trainer.serving.stored.deltas import remove_deltas
from trainer.tracking.registry import CHAMPION, Registry, Version

ROLLED_BACK = "rolled back"


def former_champions(registry: Registry) -> list[Version]:
    """The newest first, without those that were rolled back."""
    champion = registry.aliases().get(CHAMPION, 0)
    return [version for version in registry.versions({"gate": "passed"}) if version.number < champion]


def protected(pipeline: Pipeline) -> list[Version]:
    """The versions that have an alias, and those that a rollback may want."""
    registry = Registry(pipeline)
    aliased = map(registry.version, set(registry.aliases().values()))
    return [*aliased, *former_champions(registry)[: pipeline.promote.keep_champions]]


def set_champion(pipeline: Pipeline, version: Version) -> Version:
    """Gives the champion. That is a copy of the version, if ids have been forgotten since it was made."""
    registry, clean = Registry(pipeline), clean_version(pipeline, version)
    if clean != version:
        registry.set_tags(
            clean, {"gate": "passed", "gate_reason": f"it is version {version.number} without forgotten ids"}
        )
    registry.set_alias(CHAMPION, clean)
    if original := clean.tags.get("cleans"):  # so that a rollback does not take it for the champion before
        with suppress(RecmillError):  # gc has removed it
            registry.set_tags(version := registry.version(int(original)), {"gate": "cleaned"})
            remove_deltas(registry.export(version).files)
    pin_checkpoints(pipeline)
    return clean


def pin_checkpoints(pipeline: Pipeline) -> None:
    """Training removes old checkpoints without asking MLflow, so the store is told which ones to keep."""
    records = CheckpointRecords.of(Store(pipeline.data.store), pipeline.data.name)
    if records.numbers():
        records.pin(wanted_checkpoints(pipeline))


def wanted_checkpoints(pipeline: Pipeline) -> set[str]:
    return {version.tags["checkpoint"] for version in protected(pipeline) if "checkpoint" in version.tags}


def rollback(pipeline: Pipeline, to: int | None, exclude: Collection[date]) -> dict[str, Any]:
    """Everything is checked before anything is changed. If it is interrupted, the same command completes it."""
    registry, store, name = Registry(pipeline), Store(pipeline.data.store), pipeline.data.name
    manifests, verdicts, records = (
        store.manifests(),
        VerdictLog(store, name, (), pipeline.data.built_by),
        CheckpointRecords.of(store, name),
    )
    if not (champion := registry.champion()):
        raise RecmillError(f"{name} has no champion to roll back.")
    if absent := [day for day in exclude if day not in manifests]:
        raise RecmillError(f"--exclude: the store does not have {describe_days(absent)}.")

    def bad_days(version: Version) -> list[date]:
        trained = registry.export(version).record.trained
        return [day for day, own in trained.items() if day in exclude or verdicts.rejection(day, own.content)]

    target = registry.version(to) if to else next((v for v in former_champions(registry) if not bad_days(v)), None)
    if target is None:
        without = f" from before {describe_days(list(exclude))}" if exclude else ""
        raise RecmillError(f"There is no former champion{without} to go back to. Name a version with --to.")
    if days := bad_days(target):
        raise RecmillError(f"Version {target.number} has trained on {describe_days(days)}. Go back to an earlier one.")
    saved = next((each for each in records.read_all() if each.folder == target.tags.get("checkpoint")), None)

    for day in exclude:
        verdicts.add(manifests[day], "person", "excluded", ["it was excluded by a rollback"])
    if saved:
        records.rewind_to(saved)
    for version in (each for each in registry.versions() if each.number > target.number):
        registry.set_tags(version, {"gate": ROLLED_BACK, "gate_reason": f"rolled back to version {target.number}"})
    if target.tags.get("gate") != "passed":
        registry.set_tags(target, {"gate": "passed", "gate_reason": "by a rollback"})
    copies = registry.versions({"cleans": str(target.number)})  # one of these may be crowned in its place
    try:
        for version in (target, *copies):
            remove_deltas(registry.export(version).files)  # a stream may have taught it the bad days
    except OSError as error:
        raise RecmillError(f"Cannot remove the deltas of version {target.number}: {error}. Run this again.") from None
    target = set_champion(pipeline, target)

    say(
        f"Version {target.number} is the champion"
        + (f", in place of {champion.number}." if target != champion else " still.")
    )
    if saved:
        later = [
            s.day
            for s in without_trained_rows((Segment(day) for day in manifests if day > saved.map_day), saved.trained)
        ]
        aside = verdicts.bad_days(manifests)[1]
        again = [day for day in later if day not in aside]
        say(f"Training goes on from checkpoint {saved.number}, with {describe_days(again) or 'the next day'}.")
        if expired := [day for day in again if manifests[day].expired_rows]:
            warn(f"gc has removed the rows of {describe_days(expired)}, so it will go without them.")
    else:
        warn("its checkpoint is gone, so training was not rewound. recmill train --restart begins anew.")
    if exclude:
        say(f"Training passes over {describe_days(list(exclude))} until recmill accept takes that back.")
    return {
        "champion": target.number,
        "replaced": champion.number,
        "checkpoint": saved and saved.number,
        "excluded": list(map(str, sorted(exclude))),
    }
