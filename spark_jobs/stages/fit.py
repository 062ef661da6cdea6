"""Fits vocabularies, quantile boundaries and normalizers on Spark. Fitted values stay frozen until a refit."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import accumulate
from math import ceil

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from features.columns.days import Days
from features.config.pipeline import DataPipeline
from features.engine.fitting import NumberSummary, fit_numbers, fit_vocabulary, ready_to_fit, values_to_fit, word_counts
from features.operators.base import Feature
from features.operators.encoding import FittedValues
from features.quality.pending_days import pending_days
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.manifest import FitEntry, FitRecord
from spark_jobs.ingest.row_chunks import PointInTimeValues, RowChunk, map_selected_rows
from spark_jobs.ingest.selection import RowSelection
from spark_jobs.stages.point_in_time import basis

OBSERVATIONS = pa.schema(
    [("feature", pa.int32()), ("word", pa.string()), ("count", pa.int64()), ("summary", pa.binary())]
)
"""A chunk's statistics of a feature: a row for each word with its count, or one row with a pickled `NumberSummary`."""


def days_before_holdout(rows_by_day: Mapping[date, int], holdout: str) -> list[date]:
    """The days that have no row in the holdout, which is written as in `train.holdout`: `20%`, `7d` or `2h`."""
    days = sorted(rows_by_day)
    amount = float(holdout[:-1]) if holdout[:-1].replace(".", "", 1).isdigit() else 1.0
    if holdout.endswith("%"):
        training_rows = sum(rows_by_day.values()) * (1 - amount / 100)
        running_totals = accumulate(rows_by_day[day] for day in days)
        return [day for day, total in zip(days, running_totals, strict=True) if total <= training_rows]
    held_out = timedelta(days=ceil(amount / 24) if holdout.endswith("h") else amount)
    return [day for day in days if day <= days[-1] - held_out]


@dataclass(frozen=True)
class FeatureFitter:
    """Fits the features of a pipeline that have no valid fitted values yet."""

    days: Days
    """The days that the job was asked to build. The fit uses them unless the `fit:` section names others."""
    select: Callable[[DataPipeline, Days], RowSelection]
    """Returns the selected rows of some days."""
    point_in_time_values: Callable[[DataPipeline, list[str], RowSelection, list[date]], PointInTimeValues]
    """Computes the named point-in-time features for such rows."""

    def complete(
        self, pipeline: DataPipeline, frozen: FitRecord | None, serial: int, refit: bool
    ) -> tuple[DataPipeline, FitRecord | None]:
        """Returns the pipeline with all its fitted values, and their record: `frozen` itself if nothing was fitted.

        `serial` identifies the job. A refit may call this several times with the same `serial`, and each feature is
        fitted only in the first call whose pipeline has it.
        """
        frozen_entries = frozen.features if frozen else {}
        reusable = {name: entry for name, entry in frozen_entries.items() if not refit or entry.serial == serial}
        fit_days = Days(pipeline.fit.start, pipeline.fit.end)
        recorded_span = None
        if frozen and any(name in pipeline.features and not pipeline.features[name].since for name in reusable):
            recorded_span = (frozen.start, frozen.end)
            if (fit_days.start or frozen.start, fit_days.end or frozen.end) != recorded_span:
                warn(
                    f"the fitted values are frozen, from {frozen.start} to {frozen.end}. To follow `fit`, add --refit."
                )
            fit_days = Days(*recorded_span)

        entries: dict[str, FitEntry] = {}
        for since in (None, *pipeline.since_days):  # a feature with `since` is fitted on days that have it
            selection = None
            # A feature that reads a fitted one becomes ready in a later round.
            while ready := ready_to_fit(current := pipeline.as_of(since or date.min)):
                entries |= {name: reusable[name] for name in ready if _is_valid(reusable.get(name), current, name)}
                if unfitted := [name for name in ready if name not in entries]:
                    if selection is None:
                        selection, days = self._select_fit_rows(current, fit_days, since)
                        stated = Days() if since else fit_days
                        recorded_span = recorded_span or (stated.start or days[0], stated.end or days[-1])
                    for name, values in self._fit_features(current, unfitted, selection, days).items():
                        entries[name] = FitEntry(basis=_fit_basis(current, name), values=values, serial=serial)
                pipeline = pipeline.with_fitted({name: entry.values for name, entry in entries.items()})

        if recorded_span is None or all(reusable.get(name) is entry for name, entry in entries.items()):
            return pipeline, frozen if entries else None
        start, end = recorded_span
        number = frozen.number + 1 if frozen else 1
        return pipeline, FitRecord(number=number, start=start, end=end, features=frozen_entries | entries)

    def _select_fit_rows(
        self, pipeline: DataPipeline, fit_days: Days, since: date | None
    ) -> tuple[RowSelection, list[date]]:
        """Returns the rows to fit on, and their days. Unless `fit_days` has an end, the holdout is left out."""
        if since and fit_days.end and fit_days.end < since:
            fit_days = Days()
        day_range = Days(fit_days.start, fit_days.end or self.days.end) if fit_days else self.days
        if since:
            day_range = Days(max(day_range.start or since, since), day_range.end)
        selection = self.select(pipeline, day_range)
        rows_by_day = selection.count_rows_by_day()
        if not rows_by_day:
            raise RecmillError(
                f"No rows for {day_range} to fit on. Choose other days with fit.start and fit.end, and add --refit."
            )
        pending = pending_days(rows_by_day, day_range, pipeline.source.timezone)
        ended_days = {day: count for day, count in rows_by_day.items() if day not in pending} or rows_by_day
        days = list(ended_days) if fit_days.end else days_before_holdout(ended_days, pipeline.holdout)
        if not days:
            warn(
                "no whole day comes before the holdout, so values are fitted on the holdout too. To choose the "
                "days, set fit.start and fit.end."
            )
            days = list(ended_days)
        if days != list(rows_by_day):
            selection = selection.until(days[-1])
        return selection, days

    def _fit_features(
        self, pipeline: DataPipeline, names: list[str], selection: RowSelection, days: list[date]
    ) -> dict[str, FittedValues]:
        """Fits them all in one pass over the rows."""
        say(f"Fitting {', '.join(names)} on {Days(days[0], days[-1])}.")
        upstream = pipeline.with_dependencies(source for name in names for source in pipeline.fit_sources(name))
        point_in_time = [name for name in pipeline.point_in_time if name in upstream]
        point_in_time_values = (
            self.point_in_time_values(pipeline, point_in_time, selection, days) if point_in_time else None
        )
        observations = map_selected_rows(
            pipeline, selection, lambda chunk: _observe(chunk, names), OBSERVATIONS, point_in_time_values
        )
        observations.persist(StorageLevel.MEMORY_AND_DISK)
        try:
            return {
                name: _fit_feature(name, pipeline.features[name], observations.where(F.col("feature") == number))
                for number, name in enumerate(names)
            }
        finally:
            observations.unpersist()


def _fit_basis(pipeline: DataPipeline, name: str, with_hints: bool = False) -> str:
    """A fingerprint of the definitions that decide which values a feature is fitted on."""
    return fingerprint([basis(pipeline, source, with_hints=with_hints) for source in pipeline.fit_sources(name)])


def _is_valid(entry: FitEntry | None, pipeline: DataPipeline, name: str) -> bool:
    """Whether the entry was fitted for the definitions that the pipeline has now."""
    if entry is None:
        return False
    return entry.basis in (_fit_basis(pipeline, name), _fit_basis(pipeline, name, with_hints=True))


def _observe(chunk: RowChunk, names: list[str]) -> pa.Table:
    """One chunk's `OBSERVATIONS`, in which a feature is its position among `names`."""
    tables = [OBSERVATIONS.empty_table()]
    for number, name in enumerate(names):
        feature = chunk.engine.features.features[name]
        values = values_to_fit(chunk.engine, name)
        if feature.vocab:
            table = word_counts(values)
        else:
            table = pa.table(
                {"summary": [pickle.dumps(NumberSummary.of(values, chunk.row_ids, bool(feature.quantiles)))]}
            )
        tables.append(table.append_column("feature", pa.repeat(pa.scalar(number, pa.int32()), len(table))))
    return pa.concat_tables(tables, promote_options="default")


def _fit_feature(name: str, feature: Feature, observations: DataFrame) -> FittedValues:
    if feature.vocab:
        counts = observations.groupBy("word").agg(F.sum("count").alias("total")).orderBy(F.desc("total"), "word")
        return fit_vocabulary(name, feature, list(map(tuple, counts.limit(feature.vocab.size + 1).collect())))
    total = None
    for (payload,) in observations.select("summary").toLocalIterator():  # so the driver holds one sample at a time
        summary = pickle.loads(payload)
        total = total + summary if total else summary
    return fit_numbers(name, feature, total)
