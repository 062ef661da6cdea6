"""One pass over the input: computes the features of its days, and then builds their maps and files chunk by chunk."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import date, timedelta

from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from features.columns.days import Days, describe_days
from features.config.pipeline import DataPipeline
from features.io.locations import Location
from features.quality.pending_days import pending_days
from features.quality.readiness import not_ready_error
from features.runtime.console import plural, say, warn
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.manifest import ColumnRecord, DataFile, Manifest, PointInTimeRecord
from features.store.store import Store
from spark_jobs.feature_job import data_warnings
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.ingest.rejects import RejectLog
from spark_jobs.planning.build_plan import (
    BuildRequest,
    PassPlan,
    RowCountChanges,
    StoredDays,
    chunk_days,
    files_fingerprint,
    rebuildable,
)
from spark_jobs.runtime import tasks
from spark_jobs.stages import compute_features
from spark_jobs.stages.catalogue import build_catalogues
from spark_jobs.stages.column_statistics import combine_columns
from spark_jobs.stages.partition_writer import PartitionWriter
from spark_jobs.stages.point_in_time import FeaturePart, PointInTimeStage
from spark_jobs.stages.zch_maps import build_maps


def no_rows(days: Days, source_rows: Counter[date]) -> RecmillError:
    if filtered := sum(rows for day, rows in source_rows.items() if day in days):
        reason = f"source.where dropped all {filtered:,}"
    else:
        reason = f"the source has {min(source_rows)} to {max(source_rows)}" if source_rows else "the source has none"
    return RecmillError(f"No rows for {days}: {reason}. If that is as it should be, list those days in source.gaps.")


def _unlabelled(file: DataFile, outcomes: Iterable[str]) -> dict[str, ColumnRecord]:
    return dict.fromkeys(
        outcomes, ColumnRecord(encoding="label", type="float", missing=sum(file.row_groups), values=0, histogram={})
    )


@dataclass
class BuildPass:
    spark: SparkSession
    pipeline: DataPipeline
    schedule: PassPlan
    request: BuildRequest
    store: Store
    staging: Location
    run: str
    """In the name of every file that it writes."""
    cached: ExitStack
    known: RowCountChanges
    """What earlier passes of the job have found."""

    days: list[date] = field(default_factory=list)
    """Those to commit, known after `compute`."""
    source_rows: Counter[date] = field(default_factory=Counter)
    recounted: RowCountChanges = field(default_factory=RowCountChanges)
    """If `compute` leaves anything here, nothing may be committed: the job must plan again with it."""
    grown_elsewhere: set[date] = field(default_factory=set)
    """Stored days that have gained rows or outcomes, and are not this job's to build."""

    def compute(self, inputs: JobInputs, stored: StoredDays, just_built: Manifest | None, alone: bool) -> None:
        """Stages the rows. A pass that is `alone` in its job refuses to commit only empty days."""
        pipeline, spark = self.pipeline, self.spark
        newest = just_built or (stored[max(stored)] if stored else None)
        copies = newest.sides if newest and (just_built or not self.request.rebuild) else []
        events, sides = inputs.open(pipeline, self.schedule)
        self.sides = [replace(side, root=self.store.root, run=self.run, stored=copies) for side in sides]
        self.log = RejectLog(self.store, self.run, tasks.dict_accumulator(spark), inputs.suppression)
        say(f"Computing {plural(len(pipeline.stored), 'feature')} from {plural(len(self.schedule.files), 'file')}.")
        self.selection = selection = inputs.select(spark, pipeline, self.schedule, self.sides, events, self.log)

        values, self.past = None, dict[date, dict[str, PointInTimeRecord]]()
        if pipeline.past:  # which must know its days first, and reads the same rows as the fused pass
            self._cache(selection.rows)
            self._choose_days(inputs, set(selection.day_rows()), stored, alone)
            if not self.days:
                return
            self.selection = selection = selection.until(self.days[-1]) if inputs.pending else selection
            job = PointInTimeStage(pipeline, list(pipeline.past), stored, self.store.root, self.staging, self.run, True)
            outcomes = self._outcomes(inputs, stored, job.units)
            if self.recounted:
                return
            values, self.past = job.compute(selection, self.days, outcomes)
        self.output = self._cache(
            compute_features.compute_and_stage(pipeline, selection, values, self.staging, self.log)
        )
        self.pieces = tasks.collect_results(
            self.output.where(F.col("unit") == compute_features.STAGED_BATCH_UNIT).select("payload")
        )
        self.log.enforce(pipeline.source.max_rejects, selection.source_rows())
        if not pipeline.past:
            self._choose_days(inputs, {piece.day for piece in self.pieces}, stored, alone)
            self.pieces = [piece for piece in self.pieces if piece.day not in inputs.pending]
            self._outcomes(inputs, stored, [])
            if self.recounted:
                return
        self.repeats = selection.deliveries.repeats() if selection.deliveries else Counter()
        self.log.report()
        data_warnings.empty_columns(self.pieces)
        self.listed = self._list_columns(frozenset().union(*(piece.listed for piece in self.pieces)), newest)

    def _outcomes(self, inputs: JobInputs, stored: StoredDays, units: list[FeaturePart]) -> list[DataFrame]:
        """Takes the days' outcomes into the store, and gives their contributions to these units."""
        if not self.schedule.dated and (missing := inputs.missing(self.days, self.schedule, stored)):
            raise not_ready_error(missing)
        names = self.pipeline.outcomes if self.days else ()
        self.outcomes = {name: inputs.outcome_job(self.pipeline, name, stored, self.run) for name in names}
        found = [self._cache(job.events(self.spark, self.days, units)) for job in self.outcomes.values()]
        for own, job in zip(found, self.outcomes.values(), strict=True):
            own.count()
            job.check(self.days)
            self._note(inputs, job.recount(self.days), stored)
        return found

    def _note(self, inputs: JobInputs, counts: RowCountChanges, stored: StoredDays) -> None:
        """A job that was given its days builds just those, whatever it finds."""
        grown = {day for day in counts.grown - self.known.grown if rebuildable(inputs.pipeline, stored[day])}
        taken = frozenset(day for day in grown if self.request.automatic and day in self.request.days)
        self.grown_elsewhere |= grown - taken
        self.recounted |= RowCountChanges(taken, counts.shrunk if self.request.automatic else frozenset())

    def chunks(self) -> list[list[date]]:
        size = len(self.days) if self.schedule.dated else chunk_days(self.pipeline, len(self.days))
        return [self.days[first : first + size] for first in range(0, len(self.days), size or 1)]

    def manifests(self, days: list[date], stored: StoredDays, fit: str | None) -> list[Manifest]:
        """Writes all that these days need, but for their manifests."""
        pipeline, sides = self.pipeline, {day: [side.record(day) for side in self.sides] for day in days}
        say(f"Building maps and partitions for {describe_days(days)}.")
        maps = build_maps(pipeline, self.output, days, stored, self.store.root, self.run)
        items = build_catalogues(pipeline, self.output, self.selection.item_columns, days, self.store.root, self.run)
        pieces = [piece for piece in self.pieces if piece.day in maps]
        writer = PartitionWriter(pipeline, self.listed, maps, self.store, self.staging, self.run)
        written = writer.write_all(self.spark, pieces)

        meaning, fit_fingerprints, rejects = pipeline.meaning(), pipeline.fit_fingerprints(), self.log.files()
        return [
            Manifest(
                day=day,
                number=stored[day].number + 1 if day in stored else 1,
                rows=sum(sum(each.file.row_groups) for each in files),
                source_rows=self.source_rows[day],
                files=[each.file.model_copy(update={"labels": dict.fromkeys(self.outcomes)}) for each in files],
                columns=combine_columns([each.columns | _unlabelled(each.file, self.outcomes) for each in files]),
                maps=maps[day],
                sides=sides[day],
                past=self.past.get(day, {}),
                fit=fit,
                fit_fingerprints=fit_fingerprints,
                rejected=sum(each.rows for each in rejects if each.day == day),
                reject_files=[each.name for each in rejects if each.day == day],
                spec=meaning,
                spec_fingerprint=fingerprint(meaning),
                input_fingerprint=self.schedule.fingerprint_of(day),
                content_fingerprint=fingerprint([*(each.digest for each in files), *self._other_digests(day)]),
                nulls={
                    name: sum(piece.nulls[number] for piece in pieces if piece.day == day)
                    for number, name in enumerate(pipeline.stored)
                },
                catalogue=items.get(day),
                own_input=self.own_inputs.get(day),
                outcomes={name: job.record(day) for name, job in self.outcomes.items()},
                duplicates=self.repeats[day],
                format_version=2 if self.outcomes else 1,
            )
            for day, files in ((day, [each for each in written if each.day == day]) for day in days)
        ]

    def _other_digests(self, day: date) -> list[str]:
        """Of what a model learns on a day beside its rows: timelines' events, and the outcomes that came with it."""
        timelines = [record.so_far for record in self.past.get(day, {}).values() if record.so_far]
        return [*timelines, *(job.record(day).digest for job in self.outcomes.values())]

    def _cache(self, rows: DataFrame) -> DataFrame:
        self.cached.callback(rows.unpersist)
        return rows.persist(StorageLevel.DISK_ONLY)

    def _choose_days(self, inputs: JobInputs, with_rows: set[date], stored: StoredDays, alone: bool) -> None:
        schedule, asked = self.schedule, self.request.days
        self.source_rows = source_rows = self.selection.source_rows()
        self.log.enforce(self.pipeline.source.max_rejects, source_rows)
        self.own_inputs = {
            day: (files_fingerprint(files), sum(file.size for file in files))
            for day, files in self.selection.files_by_day().items()
        }
        again = {day for day in stored if day in schedule.days and day not in schedule.done}
        shrunk = frozenset(day for day in again if source_rows[day] < stored[day].source_rows)
        changed, grown = list[date](), frozenset[date]()
        if not schedule.dated:
            changed = [day for day in stored if day in asked and day not in again and self._differs(stored[day])]
            broken = inputs.broken_days(stored) if changed else set()
            mended = {day for day in changed if day in broken and source_rows[day] == stored[day].source_rows}
            grown = frozenset(day for day in changed if day in mended or source_rows[day] > stored[day].source_rows)
        self._note(inputs, RowCountChanges(grown, shrunk), stored)
        if self.recounted:
            return
        if not schedule.dated:
            data_warnings.changed_input(
                [day for day in changed if day in schedule.days and day not in self.known.grown]
            )
            with_rows = self._without_pending(inputs, with_rows, stored)
        if alone and not with_rows and not any(day in asked for day in schedule.done):
            raise no_rows(schedule.days, source_rows)
        folders = set(filter(None, schedule.files_by_day))
        if hollow := min((day for day in folders if not source_rows[day] and day not in stored), default=None):
            raise no_rows(Days(hollow, hollow), Counter())
        gone = [day for day in again if not source_rows[day] and not self._moved_elsewhere(stored[day])]
        data_warnings.gone_days([day for day in gone if stored[day].rows])
        # A stored day that has lost its rows to `where`, or to other days, is committed as empty, or its old rows
        # would live on.
        self.days = sorted(with_rows | (again | folders).difference(gone))
        if filtered := [day for day in self.days if day not in with_rows and source_rows[day]]:
            warn(f"no row of {describe_days(filtered)} was kept.")

    def _without_pending(self, inputs: JobInputs, with_rows: set[date], stored: StoredDays) -> set[date]:
        zone = self.pipeline.source.timezone
        pending = [day for day in pending_days(self.source_rows, self.request.days, zone) if day not in stored]
        if pending and not stored and pending[0] == min(self.source_rows):
            raise data_warnings.only_pending(pending, zone)
        inputs.report_pending(pending)
        return with_rows.difference(pending)

    def _differs(self, manifest: Manifest) -> bool:
        """Whether a finished day has other rows by now. A file that has grown is taken to have been added to."""
        now, then = self.own_inputs.get(manifest.day), manifest.own_input
        if not now or manifest.expired_rows is not None:
            return False
        edited = then and now[0] != then[0] and now[1] <= then[1] and not self.pipeline.source.read_by_spark
        return bool(edited) or self.source_rows[manifest.day] != manifest.source_rows

    def _moved_elsewhere(self, manifest: Manifest) -> bool:
        """Whether a day without rows is within the source's time, not before it, as when old logs have expired."""
        other_zone = manifest.spec["source"].get("timezone", "UTC") != self.pipeline.source.timezone
        within = manifest.day + timedelta(other_zone) >= min(self.source_rows, default=date.max)
        return bool(self.request.rebuild) and not self.schedule.dated and within

    def _list_columns(self, found: frozenset[str], newest: Manifest | None) -> frozenset[str]:
        """A feature that has once held several values stays a list column, until its definition changes."""
        if newest is None:
            return found
        changes = newest.changes(self.pipeline.meaning())
        same = {f.column(name) for name, f in self.pipeline.stored.items() if f"features.{name}" not in changes}
        stored = {name for name, record in newest.columns.items() if record.type.startswith("list")} & same
        for name in sorted((found - stored) & same & newest.columns.keys()):
            warn(f"{name} now holds lists. recmill reads both kinds of day; for other readers, run with --rebuild.")
        return found | stored
