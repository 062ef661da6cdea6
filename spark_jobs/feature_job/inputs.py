"""A job's input: its files, the days of them to build, and the selection of their rows."""

from collections.abc import Iterable
from datetime import date, timedelta
from functools import partial

from pyspark.sql import SparkSession

from features.columns.days import Days
from features.config.pipeline import DataPipeline
from features.config.source import InputTableSpec
from features.engine.input_table import InputTable, open_tables, snapshot_before
from features.io.file_listing import list_files
from features.io.locations import Location
from features.io.splits import InputFile
from features.quality.pending_days import has_not_ended
from features.quality.readiness import describe_missing, missing_inputs, not_ready_error
from features.runtime.console import warn
from features.runtime.errors import RecmillError
from features.store.maintenance.ownership import foreign_store_error, last_builder, require_same_source
from features.store.manifest import Manifest
from features.store.store import Store
from features.store.suppression import SuppressionList
from features.store.verdicts import VerdictLog
from spark_jobs.feature_job import data_warnings
from spark_jobs.ingest.materialize_source import materialize_table
from spark_jobs.ingest.rejects import RejectLog
from spark_jobs.ingest.selection import RowSelection, select_rows
from spark_jobs.ingest.side_join import SideJoin, needed_files
from spark_jobs.planning.build_plan import (
    BuildPlan,
    BuildRequest,
    PassPlan,
    RowCountChanges,
    StoredDays,
    files_fingerprint,
    files_for_days,
    plan_build,
    require_unchanged,
)
from spark_jobs.stages.outcomes import OutcomeStage, outcome_fingerprint


class JobInputs:
    def __init__(self, pipeline: DataPipeline) -> None:
        self.pipeline, source = pipeline, pipeline.source
        self.specs: dict[str, InputTableSpec] = {"source": source} | {
            f"source.joins.{n}": j for n, j in enumerate(source.joins)
        }
        self.specs |= {f"outcomes.{name}": own for name, own in pipeline.outcomes.items()}
        self.suppression = SuppressionList.read(Location.of(pipeline.store))
        self.pending = set[date]()
        """The days that have rows, and are left for a later job."""
        self.files = {
            name: list_files(spec.path, f"{name}.path")
            for name, spec in self.specs.items()
            if spec.path and not spec.read_by_spark
        }

    @property
    def listed(self) -> bool:
        """Whether every table has files. Those that Spark reads have none until they are landed."""
        return len(self.files) == len(self.specs)

    def land(self, spark: SparkSession, staging: Location) -> None:
        for name in self.specs.keys() - self.files.keys():
            self.files[name] = materialize_table(spark, self.specs[name], name, staging / name)

    def side_fingerprints(self, day: date) -> list[str]:
        return [
            files_fingerprint(snapshot_before(day, self.files.get(f"source.joins.{number}", [])))
            for number, join in enumerate(self.pipeline.source.joins)
            if (join.since or day) <= day
        ]

    def require_own_store(self, stored: StoredDays) -> None:
        """If no day names its builder, the store is another's when only others have models and no file is ours."""
        require_same_source(self.pipeline, stored)
        if not stored or last_builder(stored):
            return
        models = [info.base_name for info in (Location.of(self.pipeline.store) / "checkpoints").children()]
        source = PassPlan(Days(), self.files.get("source", []))
        same_files = any(manifest.input_fingerprint == source.fingerprint_of(day) for day, manifest in stored.items())
        if models and self.pipeline.name not in models and not same_files:
            raise foreign_store_error(self.pipeline, " or ".join(models))

    def plan(self, request: BuildRequest, stored: StoredDays, counts: RowCountChanges) -> BuildPlan:
        """Before a source is landed, as in a dry run, it counts as one file that has changed."""
        files = self._ended(request, stored) or [InputFile(Location.of(""), "", 0, 0)]
        changed, broken = partial(self._has_new_outcomes, request.automatic), self.broken_days(stored)

        def plan_with(files: list[InputFile]) -> BuildPlan:
            return plan_build(self.pipeline, request, files, self.side_fingerprints, stored, changed, counts, broken)

        found, whole = plan_with(files), PassPlan(request.days, files)
        missing = self.missing(found.reasons, whole, stored)
        if request.automatic and (incomplete := frozenset(missing.keys() & stored.keys())):
            warn(f"{describe_missing({day: missing.pop(day) for day in incomplete})} The store keeps what it had.")
            counts |= RowCountChanges(shrunk=incomplete)
            found = plan_with(files)
        if not missing:
            return found
        if (
            request.days
            or len(found.reasons) == 1
            or list(missing) != [max(filter(None, whole.files_by_day), default=None)]
        ):
            raise not_ready_error(missing)
        warn(describe_missing(missing))  # the day that is still arriving
        return plan_with([file for file in files if file.day not in missing])

    def _ended(self, request: BuildRequest, stored: StoredDays) -> list[InputFile]:
        """The source's files, less the {dt} folders of new days that have not ended. A marker outranks the clock."""
        files, zone = self.files.get("source", []), self.pipeline.source.timezone
        new = set() if self.pipeline.ready.marker else {file.day for file in files if file.day} - stored.keys()
        unended = sorted(day for day in new if has_not_ended(day, request.days, zone))
        ended = [file for file in files if file.day not in unended]
        if unended and not ended:
            raise data_warnings.only_pending(unended, zone)
        self.report_pending(unended)
        return ended

    def report_pending(self, days: list[date]) -> None:
        """Once in a job, however often it plans."""
        data_warnings.pending([day for day in days if day not in self.pending], self.pipeline.source.timezone)
        self.pending.update(days)

    def broken_days(self, stored: StoredDays) -> set[date]:
        return set(VerdictLog.on(Store(self.pipeline.store), self.pipeline).bad_days(stored)[0]) if stored else set()

    def missing(self, days: Iterable[date], schedule: PassPlan, stored: StoredDays) -> dict[date, list[str]]:
        """A day that was built from just these files is whole, though its markers may be gone by now."""

        def is_as_built(own: Manifest) -> bool:
            outcomes = {
                name: outcome_fingerprint(self.files.get(f"outcomes.{name}", []), own.day)
                for name in self.pipeline.outcomes
            }
            return own.input_fingerprint == schedule.fingerprint_of(own.day) and all(
                name in own.outcomes and own.outcomes[name].input == now for name, now in outcomes.items()
            )

        return missing_inputs(self.pipeline, [day for day in days if not (day in stored and is_as_built(stored[day]))])

    def _has_new_outcomes(self, automatic: bool, manifest: Manifest) -> bool:
        """Files that are gone are no change. A table without {dt} changes all the time, so only a named day asks."""
        days = (manifest.day,) if automatic else (manifest.day, None)
        for name, record in manifest.outcomes.items():
            files = [file for file in self.files.get(f"outcomes.{name}", []) if file.day in days]
            only_copied = automatic and sum(file.size for file in files) == record.input_bytes
            if files and files_fingerprint(files) != record.input and not only_copied:
                return True
        return False

    def outcome_job(self, pipeline: DataPipeline, name: str, stored: StoredDays, run: str | None) -> OutcomeStage:
        files, root = self.files[f"outcomes.{name}"], Location.of(pipeline.store)
        return OutcomeStage(pipeline, name, files, stored, self.suppression, root, run)

    def select(
        self,
        spark: SparkSession,
        pipeline: DataPipeline,
        schedule: PassPlan,
        sides: list[SideJoin],
        events: InputTable,
        log: RejectLog | None,
    ) -> RowSelection:
        wanted = set(filter(None, schedule.files_by_day))
        before = {day - timedelta(1) for day in wanted} - wanted
        files = [file for file in self.files["source"] if file.day in before]
        return select_rows(spark, pipeline, schedule, events, sides, log, self.suppression, files)

    def gone(self, stored: StoredDays) -> set[date]:
        """The stored days whose {dt} folders are no more."""
        return stored.keys() - {file.day for file in self.files["source"]} if self.pipeline.source.by_folder else set()

    def check(self, request: BuildRequest, passes: list[PassPlan], stored: StoredDays) -> None:
        """The checks that need no rows."""
        for schedule in (each for each in passes if self.listed and (each.dated or each is passes[0])):
            for side in self.open(self.pipeline.on(schedule.days.start or date.min), schedule)[1]:
                for day in filter(None, schedule.files_by_day):
                    side.snapshot(day)
        try:
            if not request.rebuild:
                require_unchanged(self.pipeline, request.days, stored)
        except RecmillError:  # a misspelt column is a change too, and is better reported as what it is
            for file in files_for_days(self.pipeline, request.days, self.files["source"])[-1:] if self.listed else ():
                self.open(self.pipeline.on(file.day or max(stored)), PassPlan(request.days, [file]))
            raise

    def open(self, pipeline: DataPipeline, schedule: PassPlan) -> tuple[InputTable, list[SideJoin]]:
        """`pipeline` is the job's, as it is on the schedule's days."""
        sides: list[list[InputFile]] = [
            needed_files(self.files[f"source.joins.{number}"], schedule) for number in range(len(pipeline.source.joins))
        ]
        events, sources = open_tables(pipeline, [schedule.files, *sides], self.files)
        forgotten = self.suppression.columns(pipeline)
        return events, [SideJoin(pipeline, number, side, forgotten=forgotten) for number, side in enumerate(sources)]

    def select_days(self, spark: SparkSession, current: PassPlan, pipeline: DataPipeline, days: Days) -> RowSelection:
        """Rows of any days, done or not, for fitting. Nothing is written."""
        source = pipeline.source
        if source.time or source.by_folder:
            current = PassPlan(days, files_for_days(pipeline, days, self.files["source"], source.gaps), source.gaps)
        if not current.files:
            raise RecmillError(
                f"No files for {days} to fit on. Choose other days with fit.start and fit.end, and add --refit."
            )
        events, sides = self.open(pipeline, current)
        return self.select(spark, pipeline, current, sides, events, None)
