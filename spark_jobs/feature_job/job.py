"""The feature job, from the pipeline file to committed days."""

import time
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from datetime import date
from functools import cache, partial
from itertools import count
from typing import Any

from pyspark.sql import SparkSession

from features.columns.days import Days, describe_days
from features.config.pipeline import DataPipeline
from features.runtime.console import plural, say
from features.runtime.errors import RecmillError
from features.store.delayed_labels import LabelUpdate, label_updates_due
from features.store.maintenance.orphan_files import clean_up_after_job
from features.store.maintenance.ownership import describe_builder
from features.store.maintenance.writer_lease import WriterLease, hold_writer_lease
from features.store.manifest import JobRecord, Manifest
from features.store.staleness import stale_days, with_lineage
from features.store.store import Store
from features.store.suppression import SuppressionList
from spark_jobs.feature_job import data_warnings
from spark_jobs.feature_job.build_pass import BuildPass, no_rows
from spark_jobs.feature_job.dry_run import describe_plan
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.feature_job.recompute_stale import recompute_stale_days
from spark_jobs.ingest.selection import RowSelection
from spark_jobs.planning.build_plan import CHUNK_DAYS, BuildPlan, BuildRequest, PassPlan, RowCountChanges, next_serial
from spark_jobs.runtime.session import OpenSession, job_settings
from spark_jobs.stages.delayed_labels import fill_labels
from spark_jobs.stages.fit import Fitter
from spark_jobs.stages.point_in_time import PointInTimeStage, StagedValues


def build_days(
    pipeline: DataPipeline,
    days: Days,
    open_session: OpenSession,
    rebuild: bool = False,
    refit: bool = False,
    dry_run: bool = False,
    mend_others: bool = False,
) -> dict[str, Any]:
    """Builds and commits days. Spark is started only if there is work, and after the checks that need no data.

    Point-in-time features are then rid of the days that are set aside. With `mend_others`, named days are not all
    that is built: so are the stored days before them that have gained rows, and every stale day.
    """
    if pipeline.lender:
        return _borrowed_days(pipeline, days, rebuild or refit)
    request = BuildRequest(days, "refit" if refit else "rebuild" if rebuild else "")
    if dry_run:
        return describe_plan(JobInputs(pipeline), request, Store(pipeline.store).manifests())
    with ExitStack() as stack:
        spark = cache(lambda: stack.enter_context(open_session()))  # a cluster's driver gets only one
        grown = set[date]()

        def build(request: BuildRequest) -> dict[str, Any]:
            return _build_days(pipeline, request, lambda: nullcontext(spark()), grown)

        earlier = _earlier_days(pipeline, days) if mend_others and not request.rebuild else None
        results = [build(BuildRequest(earlier, stored_only=True))] if earlier else []
        results.append(result := build(request))
        if grown and mend_others:
            results.append(build(BuildRequest(Days(min(grown), max(grown)), stored_only=True, grown=frozenset(grown))))
        data_warnings.late_rows(grown)
        results += recompute_stale_days(pipeline, build, mend_others and bool(days))
    return result | {
        "days": sorted({day for each in results for day in each["days"]}),
        "rows": sum(each["rows"] for each in results),
        "labelled": sorted({day for each in results for day in each["labelled"]}),
        "stale": results[-1]["stale"],
    }


def _earlier_days(pipeline: DataPipeline, days: Days) -> Days | None:
    """The stored days before those that are named, if the source can have rows of them."""
    if not (days.start and (pipeline.source.time or pipeline.source.by_folder)):
        return None
    earlier = [day for day in Store(pipeline.store).manifests() if day < days.start]
    return Days(earlier[0], earlier[-1]) if earlier else None


def _borrowed_days(pipeline: DataPipeline, days: Days, again: bool) -> dict[str, Any]:
    """So that `run` and the DAG work for such a pipeline too."""
    stored = Store(pipeline.store).manifests()
    if again or not any(day in days for day in (*stored, *pipeline.source.gaps)):
        raise RecmillError(
            f"With features_from, {pipeline.name} builds no days. Run recmill fg on {pipeline.lender}'s file."
        )
    say(f"Nothing to build: {pipeline.name} reads the days of {pipeline.lender}.")
    return {
        "days": [],
        "rows": 0,
        "duplicates": 0,
        "labelled": [],
        "tables": {},
        "stale": list(map(str, stale_days(stored))),
    }


def _build_days(
    pipeline: DataPipeline, request: BuildRequest, open_session: OpenSession, grown: set[date]
) -> dict[str, Any]:
    """It keeps `grown` up to date: the stored days that are known to have gained rows, and are yet to be built."""
    began, days = time.monotonic(), request.days
    store, inputs = Store(pipeline.store), JobInputs(pipeline)
    with hold_writer_lease(store.root, "fg") as claim:
        inputs.suppression = SuppressionList.read(store.root)  # a forget may have ended just now
        inputs.suppression.warn_if_unfinished()
        if claim.untidy:
            say("Cleaning up after a job that died.")
            clean_up_after_job(store, claim)
        job = _Job(inputs, request, store, claim)
        job.run(open_session)

    built, stored = job.built, job.stored
    rows = sum(manifest.rows for manifest in built)
    grown |= job.grown_elsewhere
    grown -= {manifest.day for manifest in built}
    data_warnings.fewer_rows(job.counts.shrunk)
    if not request.stored_only:  # the days that are named come next, and may mend them
        data_warnings.stale(stored, {*inputs.gone(stored), *job.counts.shrunk})
    if repeats := sum(m.duplicates + sum(own.duplicates for own in m.outcomes.values()) for m in built):
        say(f"Dropped {plural(repeats, 'event')} that had been delivered before.")
    if built:
        what = f"{plural(rows, 'row')} of {describe_days([manifest.day for manifest in built])}"
        say(f"Wrote {what} to {store.root} in {time.monotonic() - began:.0f} s.")
    elif not request.stored_only:
        if stored and not days:
            newest = stored[max(stored)]
            data_warnings.changed_settings(pipeline, newest)
            # A table that Spark reads is copied anew each time, so its files tell nothing.
            if not any(join.read_by_spark for join in pipeline.source.joins):
                data_warnings.changed_side_tables(newest, inputs.side_fingerprints(newest.day))
        gap = days.start == days.end and days.start in pipeline.source.gaps - stored.keys()
        say(f"Nothing to build: {days} is in source.gaps." if gap else f"Nothing to build: {store.root} is up to date.")
    maps = built[-1].maps if built else {}
    return {
        "days": [str(manifest.day) for manifest in built],
        "rows": rows,
        "duplicates": repeats,
        "labelled": list(map(str, sorted(job.labelled))),
        "tables": {name: {"size": record.layout.rows, "occupied": record.occupied} for name, record in maps.items()},
        "stale": list(map(str, stale_days(stored))),
    }


class _Job:
    def __init__(self, inputs: JobInputs, request: BuildRequest, store: Store, claim: WriterLease) -> None:
        self.inputs, self.request, self.store, self.claim = inputs, request, store, claim
        self.stored, self.built = store.manifests(), list[Manifest]()
        self.fit = max((manifest.fit for manifest in self.stored.values() if manifest.fit), default=None)
        self.staging, self.passes = store.staging(claim.job), count()
        self.labelled, self.grown_elsewhere, self.counts = set[date](), set[date](), RowCountChanges(request.grown)

    def run(self, open_session: OpenSession) -> None:
        self.inputs.require_own_store(self.stored)
        plan = self._plan() if self.inputs.listed else None
        if plan and not plan.passes and not any(self._fills().values()):
            return
        say("Starting Spark.")
        self.claim.untidy = True
        try:
            with open_session() as spark, job_settings(spark, self.inputs.pipeline.source.timezone):
                self.staging.make_folder()
                self.inputs.land(spark, self.staging)
                self._build(spark, plan or self._plan())
                # What only the rows could tell may have made more days stale.
                if self.built and not self.request.rebuild and stale_days(self.stored):
                    again = self._plan_again()
                    self._build(spark, again if again.reasons else BuildPlan())
                self._fill_labels(spark)
        except BaseException:
            if self.built:
                days = describe_days([manifest.day for manifest in self.built])
                say(f"Committed before the job stopped: {days}. The same command goes on from there.")
            with suppress(OSError, RecmillError):  # whatever stopped the job is the error to report
                clean_up_after_job(self.store, self.claim)
            raise
        clean_up_after_job(self.store, self.claim)

    def _fills(self) -> dict[str, list[LabelUpdate]]:
        return {name: label_updates_due(self.stored, name, own) for name, own in self.inputs.pipeline.outcomes.items()}

    def _fill_labels(self, spark: SparkSession) -> None:
        """A day keeps its serial, as its features and its state stay the same."""
        for name, fills in self._fills().items():
            spec = self.inputs.pipeline.outcomes[name]
            for first in range(0, len(fills), CHUNK_DAYS):
                run, own = f"{self.claim.job}{next(self.passes):x}", fills[first : first + CHUNK_DAYS]
                for manifest in fill_labels(spark, self.store, self.stored, name, spec, own, run):
                    self.claim.confirm()
                    self.store.commit(manifest)
                    self.stored[manifest.day] = manifest
                    self.store.sweep(manifest)
                    self.labelled.add(manifest.day)

    def _plan(self) -> BuildPlan:
        plan = self.inputs.plan(self.request, self.stored, self.counts)
        self.inputs.check(self.request, plan.passes, self.stored)
        data_warnings.changed_input(plan.changed)
        data_warnings.gone_days(plan.gone)
        if self.inputs.pipeline.source.by_folder:
            data_warnings.missing_days(set(plan.reasons), {*self.stored, *self.inputs.pipeline.source.gaps})
        if plan.resumed:
            say(f"Going on with the {plan.resumed.rebuild} that was interrupted.")
        return plan

    def _plan_again(self) -> BuildPlan:
        counts = replace(self.counts, grown=self.counts.grown.difference(manifest.day for manifest in self.built))
        return self.inputs.plan(self.request, self.stored, counts)

    def _build(self, spark: SparkSession, plan: BuildPlan) -> None:
        job = JobRecord(
            id=self.claim.job,
            builder=describe_builder(self.inputs.pipeline),
            request=self.request.digest(self.inputs.pipeline),
            rebuild=self.request.rebuild,
            began=plan.resumed.began if plan.resumed else next_serial(self.stored),
        )
        left, source_rows, fitted = list(plan.passes), Counter[date](), None
        while left:
            schedule, run = left.pop(0), f"{job.id}{next(self.passes):x}"
            staging = self.staging / run
            staging.make_folder()
            pipeline = self.inputs.pipeline.on(schedule.days.start or date.min)
            if fitted is None or fitted.beginnings != pipeline.beginnings:
                fitted, fit = self._fitted(spark, pipeline, schedule, run, job)
            with ExitStack() as cached:
                work = BuildPass(spark, fitted, schedule, self.request, self.store, staging, run, cached, self.counts)
                work.compute(self.inputs, self.stored, self.built[-1] if self.built else None, len(plan.passes) == 1)
                self.grown_elsewhere |= work.grown_elsewhere
                if work.recounted:
                    if grown := work.recounted.grown:
                        say(f"Building {describe_days(list(grown))} again, for rows that have arrived since.")
                    self.counts |= work.recounted
                    left = list(self._plan_again().passes)
                    continue
                if not schedule.dated:  # by now it is known which days the source has
                    source_rows = work.source_rows
                    due = source_rows.keys() - self.inputs.pending
                    left = [each for each in left if any(day in each.days for day in due - each.done)]
                # Without {dt}, pending days must be looked for again, though the files stay the same.
                ends_request = not left and (schedule.dated or not self.inputs.pending)
                for chunk in work.chunks():
                    for manifest in work.manifests(chunk, self.stored, fit):
                        self._commit(manifest, job, last=ends_request and manifest.day == work.days[-1])
                    if left or chunk[-1] != work.days[-1]:
                        say(f"Committed up to {chunk[-1]}.")
            staging.remove()
        known = {*self.counts.shrunk, *(plan.passes[0].done if plan.passes else ())}
        if plan.passes and not self.built and not any(day in self.request.days for day in known):
            raise no_rows(self.request.days, source_rows)

    def _commit(self, manifest: Manifest, job: JobRecord, last: bool) -> None:
        days = len({*self.stored, manifest.day})
        job = job.model_copy(update={"serial": next_serial(self.stored), "ended_with": days if last else None})
        manifest = with_lineage(manifest.model_copy(update={"job": job}), self.stored)
        self.claim.confirm()
        self.store.commit(manifest)
        self.built.append(manifest)
        self.stored = dict(sorted((self.stored | {manifest.day: manifest}).items()))
        self.store.sweep(manifest)

    def _fitted(
        self, spark: SparkSession, pipeline: DataPipeline, schedule: PassPlan, run: str, job: JobRecord
    ) -> tuple[DataPipeline, str | None]:
        """The pipeline with its fitted values, and the name that they are stored under."""
        frozen = self.store.fit(self.fit) if self.fit else None

        def look_back(
            pipeline: DataPipeline, names: list[str], selection: RowSelection, days: list[date]
        ) -> StagedValues:
            job = PointInTimeStage(pipeline, names, self.stored, self.store.root, self.staging / run, run, False)
            read = filter(None, dict.fromkeys(map(pipeline.outcome_of, names)))
            jobs = [self.inputs.outcome_job(pipeline, name, self.stored, None) for name in read]
            return job.compute(selection, days, [own.events(spark, days, job.units) for own in jobs])[0]

        fitter = Fitter(self.request.days, partial(self.inputs.select_days, spark, schedule), look_back)
        pipeline, record = fitter.complete(pipeline, frozen, job.began, job.rebuild == "refit")
        if record and record is not frozen:
            self.fit = self.store.write_fit(record, run)
        return pipeline, self.fit if record else None
