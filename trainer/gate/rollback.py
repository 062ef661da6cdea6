"""`recmill rollback`: makes an earlier version the champion, and rewinds training to its checkpoint."""

from collections.abc import Collection, Mapping
from datetime import date
from typing import Any

from features.columns.days import describe_days
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.store.manifest import Manifest
from features.store.store import Store
from features.store.verdicts import VerdictLog
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.checkpoint.records import CheckpointRecords
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, without_trained_rows
from trainer.gate.champions import ROLLED_BACK, former_champions, set_champion
from trainer.planning.definition import changes_since
from trainer.serving.stored.deltas import remove_deltas
from trainer.tracking.registry import Registry, Version


def rollback(pipeline: Pipeline, to: int | None, exclude: Collection[date]) -> dict[str, Any]:
    """Goes back to version `to`, or else to the newest former champion without bad days. Returns the command's JSON.

    Training passes over the days in `exclude` from then on. Everything is checked before anything is changed, and if
    the command is interrupted, the same command completes it.
    """
    registry, store = Registry(pipeline), Store(pipeline.data.store)
    name = pipeline.data.name
    manifests = store.manifests()
    records = CheckpointRecords.of(store, name)
    verdicts = VerdictLog(store, name, (), pipeline.data.built_by)
    if not (champion := registry.champion()):
        raise RecmillError(f"{name} has no champion to roll back.")
    if absent := [day for day in exclude if day not in manifests]:
        raise RecmillError(f"--exclude: the store does not have {describe_days(absent)}.")
    target = _choose_target(registry, verdicts, to, exclude)
    checkpoint = next((record for record in records.read_all() if record.folder == target.tags.get("checkpoint")), None)

    for day in exclude:
        verdicts.add(manifests[day], "person", "excluded", ["it was excluded by a rollback"])
    if checkpoint:
        records.rewind_to(checkpoint)
    for version in registry.versions():
        if version.number > target.number:
            registry.set_tags(version, {"gate": ROLLED_BACK, "gate_reason": f"rolled back to version {target.number}"})
    if target.tags.get("gate") != "passed":
        registry.set_tags(target, {"gate": "passed", "gate_reason": "by a rollback"})
    clean_copies = registry.versions({"cleans": str(target.number)})  # one may become the champion in its place
    try:
        for version in (target, *clean_copies):
            remove_deltas(registry.export(version).files)  # a stream may have trained it on the bad days
    except OSError as error:
        raise RecmillError(f"Cannot remove the deltas of version {target.number}: {error}. Run this again.") from None
    target = set_champion(pipeline, target)

    ending = " still" if target == champion else f", in place of {champion.number}"
    say(f"Version {target.number} is the champion{ending}.")
    if checkpoint:
        _say_what_training_repeats(checkpoint, manifests, verdicts)
        _warn_if_pipeline_differs(pipeline, checkpoint, target)
    else:
        warn("its checkpoint is gone, so training was not rewound. recmill train --restart trains a new model.")
    if exclude:
        say(f"Training skips {describe_days(list(exclude))} from now on. To undo that, use recmill accept.")
    return {
        "champion": target.number,
        "replaced": champion.number,
        "checkpoint": checkpoint and checkpoint.number,
        "excluded": list(map(str, sorted(exclude))),
    }


def _choose_target(registry: Registry, verdicts: VerdictLog, to: int | None, exclude: Collection[date]) -> Version:
    def bad_days(version: Version) -> list[date]:
        trained = registry.export(version).record.trained
        return [day for day, rows in trained.items() if day in exclude or verdicts.rejection(day, rows.content)]

    if to:
        target = registry.version(to)
        if days := bad_days(target):
            raise RecmillError(f"Version {to} has trained on {describe_days(days)}. Go back to an earlier one.")
        return target
    for version in former_champions(registry):
        if not bad_days(version):
            return version
    condition = f" from before {describe_days(list(exclude))}" if exclude else ""
    raise RecmillError(f"There is no former champion{condition} to go back to. Name a version with --to.")


def _say_what_training_repeats(
    checkpoint: Checkpoint, manifests: Mapping[date, Manifest], verdicts: VerdictLog
) -> None:
    later = without_trained_rows((Segment(day) for day in manifests if day > checkpoint.map_day), checkpoint.trained)
    _, excluded_days = verdicts.bad_days(manifests)
    days = [segment.day for segment in later if segment.day not in excluded_days]
    say(f"Training will continue from checkpoint {checkpoint.number}, with {describe_days(days) or 'the next day'}.")
    if expired := [day for day in days if manifests[day].expired_rows]:
        warn(f"gc has removed the rows of {describe_days(expired)}, so training will skip them.")


def _warn_if_pipeline_differs(pipeline: Pipeline, checkpoint: Checkpoint, version: Version) -> None:
    try:
        changes = changes_since(checkpoint, pipeline)
    except RecmillError as error:  # a mistake in the file must not fail a rollback that has been made
        warn(f"training cannot continue until the pipeline file is corrected. {error}")
        return
    if changes:
        warn(
            f"{pipeline.path.name} differs from the file that version {version.number} was trained with: "
            f"{', '.join(changes)}. Training stops with an error until you do one of these:\n"
            "  Undo that change in the file. If it was to features or labels, then run recmill fg with --rebuild.\n"
            f"  Or keep the change, and run recmill train with --init-from {pipeline.data.name}, or with --restart."
        )
