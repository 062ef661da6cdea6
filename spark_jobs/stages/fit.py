"""Fits vocabularies, quantile boundaries and normalizers' constants. What has been fitted stays frozen."""

import pickle
from collections.abc import Callable, Mapping
from datetime import date, timedelta
from itertools import accumulate

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import functions as F

from features.columns.times import Days
from features.config.pipeline import DataPipeline
from features.engine.fitting import NumberSummary, fit_numbers, fit_vocabulary, ready_to_fit, values_to_fit, word_counts
from features.operators.encoding import FittedValues
from features.quality.pending_days import pending_days
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.manifest import FitEntry, FitRecord
from spark_jobs.ingest.row_chunks import PointInTimeValues, RowChunk, map_selected_rows
from spark_jobs.ingest.selection import RowSelection
from spark_jobs.stages.point_in_time import basis

SEEN = pa.schema([("feature", pa.int32()), ("word", pa.string()), ("count", pa.int64()), ("summary", pa.binary())])
LookBack = Callable[[DataPipeline, list[str], RowSelection, list[date]], PointInTimeValues]


def days_before_holdout(rows: Mapping[date, int], holdout: str) -> list[date]:
    """The days that have no part in it."""
    days, amount = sorted(rows), float(holdout[:-1]) if holdout[:-1].replace(".", "", 1).isdigit() else 1.0
    if holdout.endswith("%"):
        limit = sum(rows.values()) * (1 - amount / 100)
        return [day for day, so_far in zip(days, accumulate(rows[day] for day in days), strict=True) if so_far <= limit]
    return [day for day in days if day <= days[-1] - timedelta(-(-amount // 24) if holdout.endswith("h") else amount)]


class Fitter:
    """`select` gives the selected rows of some days, and `look_back` their point-in-time values."""

    def __init__(self, days: Days, select: Callable[[DataPipeline, Days], RowSelection], look_back: LookBack) -> None:
        self.days, self.select, self.look_back = days, select, look_back

    def complete(
        self, pipeline: DataPipeline, frozen: FitRecord | None, serial: int, refit: bool
    ) -> tuple[DataPipeline, FitRecord | None]:
        """The pipeline with all its fitted values, and their record: `frozen` itself if nothing had to be fitted.

        A refit may take several calls, and fits each feature once: in the first call of its `serial` that has it.
        """
        earlier = frozen.features if frozen else {}
        kept = {name: entry for name, entry in earlier.items() if not refit or entry.serial == serial}
        stated, span = Days(pipeline.fit.start, pipeline.fit.end), None
        if frozen and any(name in pipeline.features and not pipeline.features[name].since for name in kept):
            if (stated.start or frozen.start, stated.end or frozen.end) != (frozen.start, frozen.end):
                warn(
                    f"the fitted values are frozen, from {frozen.start} to {frozen.end}. To follow `fit`, add --refit."
                )
            stated, span = Days(frozen.start, frozen.end), (frozen.start, frozen.end)
        entries = dict[str, FitEntry]()
        for since in (None, *pipeline.beginnings):  # a feature is fitted on days that it has
            selection, days = None, list[date]()
            while ready := ready_to_fit(begun := pipeline.on(since or date.min)):
                bases = {name: fingerprint([basis(begun, each) for each in begun.fitted_from(name)]) for name in ready}
                for name in (name for name in ready if name in kept):
                    older = fingerprint([basis(begun, each, with_hints=True) for each in begun.fitted_from(name)])
                    if kept[name].basis in (bases[name], older):
                        entries[name] = kept[name]
                if names := [name for name in ready if name not in entries]:
                    if selection is None:
                        selection, days = self._selection(begun, stated, since)
                        span = span or (
                            (stated.start or days[0], stated.end or days[-1]) if not since else (days[0], days[-1])
                        )
                    say(f"Fitting {', '.join(names)} on {Days(days[0], days[-1])}.")
                    values = self._fit(begun, names, selection, days)
                    entries |= {name: FitEntry(basis=bases[name], values=values[name], serial=serial) for name in names}
                pipeline = pipeline.with_fitted({name: entry.values for name, entry in entries.items()})
        if span is None or all(kept.get(name) is entry for name, entry in entries.items()):
            return pipeline, frozen if entries else None
        number = frozen.number + 1 if frozen else 1
        return pipeline, FitRecord(number=number, start=span[0], end=span[1], features=earlier | entries)

    def _selection(self, pipeline: DataPipeline, stated: Days, since: date | None) -> tuple[RowSelection, list[date]]:
        stated = Days() if since and stated.end and stated.end < since else stated
        wanted = Days(stated.start, stated.end or self.days.end) if stated else self.days
        wanted = Days(max(wanted.start or since, since), wanted.end) if since else wanted
        rows = (selection := self.select(pipeline, wanted)).day_rows()
        if not rows:
            raise RecmillError(
                f"No rows for {wanted} to fit on. Choose other days with fit.start and fit.end, and add --refit."
            )
        pending = pending_days(rows, wanted, pipeline.source.timezone)
        due = {day: count for day, count in rows.items() if day not in pending} or rows
        days = list(due) if stated.end else days_before_holdout(due, pipeline.holdout)
        if not days:
            warn(
                "no day lies wholly before the holdout, so the fit takes in the holdout too. fit.start and "
                "fit.end choose."
            )
        days = days or list(due)
        return selection if days == list(rows) else selection.until(days[-1]), days

    def _fit(
        self, pipeline: DataPipeline, names: list[str], selection: RowSelection, days: list[date]
    ) -> dict[str, FittedValues]:
        upstream = pipeline.upstream(each for name in names for each in pipeline.fitted_from(name))
        needed = [name for name in pipeline.past if name in upstream]
        past = self.look_back(pipeline, needed, selection, days) if needed else None
        seen = map_selected_rows(pipeline, selection, lambda rows: _observe(rows, names), SEEN, past).persist(
            StorageLevel.MEMORY_AND_DISK
        )
        try:
            values = {}
            for number, name in enumerate(names):
                feature, own = pipeline.features[name], seen.where(F.col("feature") == number)
                if feature.vocab:
                    counts = own.groupBy("word").agg(F.sum("count").alias("total")).orderBy(F.desc("total"), "word")
                    values[name] = fit_vocabulary(
                        name, feature, list(map(tuple, counts.limit(feature.vocab.size + 1).collect()))
                    )
                else:
                    summary = None
                    for (payload,) in own.select("summary").toLocalIterator():  # the driver holds one sample at a time
                        summary = summary + pickle.loads(payload) if summary else pickle.loads(payload)
                    values[name] = fit_numbers(name, feature, summary)
            return values
        finally:
            seen.unpersist()


def _observe(rows: RowChunk, names: list[str]) -> pa.Table:
    tables = []
    for number, name in enumerate(names):
        feature, values = rows.evaluation.features.features[name], values_to_fit(rows.evaluation, name)
        if feature.vocab:
            table = word_counts(values)
        else:
            table = pa.table({"summary": [pickle.dumps(NumberSummary.of(values, rows.ids, bool(feature.quantiles)))]})
        tables.append(table.append_column("feature", pa.repeat(pa.scalar(number, pa.int32()), len(table))))
    return pa.concat_tables([SEEN.empty_table(), *tables], promote_options="default")
