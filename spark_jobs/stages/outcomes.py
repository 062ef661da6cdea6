"""Takes each day's outcomes into the store, and hands them to the point-in-time features that look at them."""

import pickle
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from features.columns.digests import table_digest
from features.columns.hashing import NO_KEY
from features.columns.ragged import split_by_group
from features.columns.times import day_from_number, day_to_number
from features.config.pipeline import DataPipeline
from features.engine.outcome_reader import EVENTS_PREFIX, OutcomeReader
from features.io.listing import FileSplit, InputFile, split_files
from features.io.locations import Location
from features.quality.readiness import not_ready_error
from features.runtime.sections import fingerprint
from features.store.chains import ChainFiles
from features.store.manifest import OutcomeRecord
from features.store.suppression import SuppressionList
from spark_jobs.planning.build_plan import RowCountChanges, StoredDays, files_fingerprint
from spark_jobs.runtime import tasks
from spark_jobs.runtime.unit_shuffle import CONTRIBUTION_SCHEMA, DayPayloads, contribution_table, process_by_unit
from spark_jobs.stages.point_in_time import FeaturePart, contributions_of


def outcome_fingerprint(files: Sequence[InputFile], day: date) -> str:
    return files_fingerprint([file for file in files if file.day in (day, None)])


@dataclass
class OutcomeStage:
    """One outcome's. A day takes those that have arrived since the day before it in the store."""

    pipeline: DataPipeline
    name: str
    files: list[InputFile]
    stored: StoredDays
    suppression: SuppressionList
    root: Location
    run: str | None
    """None if nothing is to be written, as for a fit."""

    def events(self, spark: SparkSession, days: list[date], units: Sequence[FeaturePart]) -> DataFrame:
        """What it contributes to those units. Computing it writes the files."""
        pipeline, name, run, suppression = self.pipeline, self.name, self.run, self.suppression
        every, parts = sorted({*days, *self.stored}), pipeline.outcomes[name].parts
        before = dict(zip(every[1:], every, strict=False))
        numbers = np.array(list(map(day_to_number, every)))
        wanted = np.append(np.isin(numbers, list(map(day_to_number, days))), False)
        features = [own for own in dict.fromkeys(own for own, _ in units) if pipeline.outcome_of(own) == name]
        chosen = [f for f in self.files if not f.day or (f.day >= every[0] and wanted[bisect_left(every, f.day)])]
        reader = OutcomeReader.open(pipeline, name, features, chosen or self.files, suppression.columns(pipeline))
        links, earlier = ChainFiles(self.root / "outcomes" / name), self._earlier(days, before)
        self._notes, self._arrivals = notes, counts = tasks.dict_accumulator(spark), tasks.dict_accumulator(spark)
        if run:
            links.folder.make_folder()

        def read(number: int, split: FileSplit) -> Iterator[pa.Table]:
            seen = Counter[int]()
            for rows in reader.read(split):
                arrivals, rows = rows["day"].to_numpy(), rows.append_column("split", pa.repeat(number, len(rows)))
                places = np.searchsorted(numbers, arrivals)
                seen.update(dict(zip(*(own.tolist() for own in np.unique(arrivals, return_counts=True)), strict=True)))
                own = np.flatnonzero(wanted[places] & (arrivals >= numbers[0]))
                groups = split_by_group(own, places[own] * parts + rows["key"].to_numpy()[own] % parts)
                output = [(each % parts, numbers[each // parts], pickle.dumps(rows.take(own))) for each, own in groups]
                yield contribution_table(output)
            counts.add({number: seen})

        def gather(part: int, payloads: DayPayloads) -> Iterator[pa.Table]:
            ids: dict[date | None, np.ndarray] = {}
            for day in days:
                if (record := earlier.get(day)) and part < len(record.events) and record.events[part]:
                    ids = {before[day]: links.read_link(record.name, part, ["id"])["id"].to_numpy()}
                if not (tables := list(map(pickle.loads, payloads(day)))):
                    continue
                given = pa.concat_tables(tables).sort_by([("split", "ascending"), ("ordinal", "ascending")])
                first = _first_deliveries(given["id"].to_numpy(), ids.get(before.get(day), np.empty(0)))
                rows, ids = given.filter(first), {day: given["id"].to_numpy()}
                # A redelivered one is stored without its key, so that the next day knows its id too.
                kept = given.drop_columns(
                    ["split", "ordinal", *(EVENTS_PREFIX + own for own in features)]
                ).combine_chunks()
                kept = kept.set_column(0, "key", pa.array(np.where(first, kept["key"].to_numpy(), NO_KEY)))
                if run:
                    links.write_link(f"{day}-{run}", part, kept)
                notes.add({(day, part): (len(kept), len(kept) - len(rows), table_digest(kept))})
                for own in features:
                    events = suppression.in_events(
                        pipeline.table_of(own), pa.Table.from_struct_array(rows[EVENTS_PREFIX + own])
                    )
                    # Before the day's rows in the order of the source, and told from them by that.
                    place = {"time": rows["arrived"], "split": pa.repeat(pa.scalar(-1, pa.int32()), len(rows))}
                    place |= {"ordinal": np.arange(len(rows)) * parts + part}
                    days_of = np.full(len(rows), day_to_number(day))
                    yield contributions_of(events, pa.table(place), days_of, units.index((own, 0)), pipeline.past[own])

        count = tasks.count_for_bytes(spark, sum(file.size for file in chosen))
        return process_by_unit(
            tasks.map_items(spark, split_files(chosen), count, read, CONTRIBUTION_SCHEMA),
            parts,
            count,
            gather,
            CONTRIBUTION_SCHEMA,
        )

    def _earlier(self, days: list[date], before: Mapping[date, date]) -> dict[date, OutcomeRecord]:
        """For a day that follows a stored one, that one's record, by which redeliveries are told."""
        stored = {day: self.stored[before[day]] for day in days if day in before and before[day] not in days}
        found = {day: own.outcomes.get(self.name) for day, own in stored.items() if own.expired_rows is None}
        return {day: own for day, own in found.items() if own and self.pipeline.outcomes[self.name].unique}

    def check(self, days: list[date]) -> None:
        """Once its events have been computed. Without {dt}, only they can tell whether the table is whole."""
        if self.pipeline.outcomes[self.name].by_folder:
            return
        arrivals, setting = sum(self._arrivals.value.values(), Counter[int]()), f"outcomes.{self.name}"
        last = day_from_number(max(arrivals)) if arrivals else date.min
        if behind := [day for day in days if day > last and str(day) not in self.pipeline.ready.gaps]:
            ends = f"ends on {last}" if arrivals else "has no events"
            raise not_ready_error({day: [f"{setting} {ends}"] for day in behind})

    def recount(self, days: list[date]) -> RowCountChanges:
        """Once its events have been computed: other stored days that have gained some, and those of these that lost."""
        arrivals = sum(self._arrivals.value.values(), Counter[int]())
        stored = {day: sum(m.outcomes[self.name].events) for day, m in self.stored.items() if self.name in m.outcomes}
        grown = (day for day, events in stored.items() if day not in days and arrivals[day_to_number(day)] > events)
        shrunk = (day for day, events in stored.items() if day in days and sum(self.record(day).events) < events)
        return RowCountChanges(frozenset(grown), frozenset(shrunk))

    def record(self, day: date) -> OutcomeRecord:
        """Once its events have been computed."""
        spec = self.pipeline.outcomes[self.name]
        counts, repeats, digests = zip(
            *(self._notes.value.get((day, part), (0, 0, "")) for part in range(spec.parts)), strict=True
        )
        return OutcomeRecord(
            name=f"{day}-{self.run}",
            events=list(counts),
            duplicates=sum(repeats),
            digest=fingerprint(digests),
            input=outcome_fingerprint(self.files, day),
            input_bytes=sum(file.size for file in self.files if file.day in (day, None)),
            delay=spec.delay,
        )


def _first_deliveries(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    first = np.zeros(len(ids), bool)
    first[np.unique(ids, return_index=True)[1]] = True
    return (first & ~np.isin(ids, known)) | (ids == NO_KEY)
