"""The daily model that a stream goes on from, and looking out for the next one."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date

from mlflow import MlflowClient

from features.columns.days import day_span
from features.io.locations import Location
from features.runtime.console import say
from features.runtime.errors import RecmillError
from features.store.manifest import TIME
from features.store.store import Store
from features.store.suppression import SuppressionList, last_finished_request
from features.store.verdicts import VerdictLog
from trainer.checkpoint.records import CheckpointRecords
from trainer.config.pipeline import Pipeline
from trainer.config.sections.serving import Precision
from trainer.export.source import ExportSource
from trainer.gate.usual_auc import find_usual_auc
from trainer.planning.plan import definition_of, require_continuity
from trainer.tracking.registry import CHAMPION, Registry, Version

VERDICT_SECONDS = 300


@dataclass(frozen=True)
class Base:
    version: Version
    precision: Precision
    origin: ExportSource
    since: int
    """Where its data ends, in microseconds."""
    bad_days: frozenset[date]
    usual_auc: float | None
    suppression: SuppressionList


def stream_root(pipeline: Pipeline) -> Location:
    """By default beside the store, which the stream never writes."""
    store, chosen = Location.of(pipeline.data.store), pipeline.stream and pipeline.stream.folder
    if not chosen and store.scheme and "/" not in store.path:
        raise RecmillError("The store is a whole bucket, so the stream has no place beside it. Set stream.folder.")
    root = Location.of(chosen) if chosen else store.parent / f"{store.name}-stream"
    if root.scheme == store.scheme and f"{root.path}/".startswith(f"{store.path}/"):
        raise RecmillError(f"stream.folder is within the store {store}, which the stream must not write. Name another.")
    return root / pipeline.data.name


def bad_days(verdicts: VerdictLog, store: Store) -> frozenset[date]:
    broken, excluded = verdicts.bad_days(store.manifests())
    return frozenset({*broken, *excluded})


def find_base(pipeline: Pipeline) -> Base:
    """The champion, as that is what servers have. Before there is one, the newest version."""
    registry, store, name = Registry(pipeline), Store(pipeline.data.store), pipeline.data.name
    newest = registry.newest()
    if not (version := registry.champion() or newest):
        raise RecmillError(f"{name} has no daily model for the stream to go on from. Run recmill run first.")
    records = CheckpointRecords.of(store, name).read_all()
    if not (saved := next((each for each in records if each.folder == version.tags.get("checkpoint")), None)):
        raise RecmillError(f"The checkpoint of version {version.number} is gone. Train and promote a newer model.")
    if saved.sparse:
        raise RecmillError(f"Version {version.number} was trained with train.table_files, which the stream cannot use.")
    if newest and newest != version:
        say(f"Version {newest.number} is newer, but it is not the champion.")
    origin = ExportSource.from_checkpoint(pipeline, str(saved.number))
    require_continuity(saved, definition_of(origin.pipeline), list(origin.pipeline.data.features))
    for table, spec in origin.pipeline.data.zch_tables().items():
        if spec.layout != saved.maps[table].layout:
            raise RecmillError(
                f"The ZCH table {table} has another shape than in version {version.number}. Run recmill run first."
            )
    last, source = max(saved.seen_days), pipeline.data.source
    start, since = day_span(last, source.timezone)
    if cut := saved.seen_days[last].stop:
        since = cut[0] + bool(cut[1])  # which events of that very time it has learnt, their messages do not tell
    elif last in origin.manifests and (times := origin.manifests[last].columns.get(TIME)) and source.time:
        since = min(since, max(start, int(times.max or 0) + 1))  # the store may have only a part of the day
    verdicts = VerdictLog.for_pipeline(store, pipeline.data)
    usual = find_usual_auc(pipeline, verdicts, version)
    precision = registry.export(version).record.precision
    # The stream holds the tables on its own ranks, and keeps its checkpoints by rules of its own.
    kept = pipeline.train.checkpoint.model_copy(update={"keep_last": 2, "keep_best": 0})
    plain = dict.fromkeys(("hybrid", "readers", "ray", "table_files")) | {"checkpoint": kept}
    streamed = replace(origin.pipeline, train=origin.pipeline.train.model_copy(update=plain))
    return Base(
        version,
        precision,
        replace(origin, pipeline=streamed),
        since,
        bad_days(verdicts, store),
        usual,
        SuppressionList.read(store.root),
    )


class ChampionWatcher:
    """On a thread of its own, as MLflow may be slow to answer, or away."""

    def __init__(self, base: Base, client: MlflowClient, seconds: float) -> None:
        self.base, self.client, self.seconds = base, client, seconds
        self.outdated = False
        self._ended, self._judged = threading.Event(), time.monotonic()
        threading.Thread(target=self._watch, name="lookout", daemon=True).start()

    def close(self) -> None:
        self._ended.set()

    def look(self) -> None:
        base, pipeline = self.base, self.base.origin.pipeline
        with suppress(Exception):  # the stream goes on with the model that it has
            champion = self.client.get_registered_model(pipeline.data.name).aliases.get(CHAMPION)
            self.outdated |= champion is not None and int(champion) != base.version.number
            if time.monotonic() > self._judged + VERDICT_SECONDS:
                self._judged, store = time.monotonic(), base.origin.store
                self.outdated |= bad_days(VerdictLog.for_pipeline(store, pipeline.data), store) != base.bad_days
                self.outdated |= last_finished_request(store.root) > base.suppression.number

    def _watch(self) -> None:
        while not self._ended.wait(self.seconds):
            self.look()
