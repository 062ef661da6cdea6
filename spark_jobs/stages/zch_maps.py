"""Builds the ZCH maps. A task takes a part of a table through all of a chunk's days, so many days cost one stage."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from features.columns.ragged import split_by_group
from features.columns.times import day_to_number, describe_days
from features.config.pipeline import DataPipeline
from features.io.locations import Location
from features.runtime.console import say, warn
from features.runtime.sections import fingerprint
from features.store.chains import ChainStep, plan_chain_steps
from features.store.manifest import MapRecord
from features.store.zch_maps import MapFiles, part_digest
from features.zch.counts import KEY_COUNT, merge_counts
from features.zch.layout import ROWS_PER_PART
from features.zch.policy import DayContext, ZchSpec
from features.zch.update import ID_RECORD, MapUpdater, reshape_state
from spark_jobs.planning.build_plan import StoredDays
from spark_jobs.runtime import tasks
from spark_jobs.runtime.unit_shuffle import CONTRIBUTION_SCHEMA, DayPayloads, process_by_unit
from spark_jobs.stages.compute_features import map_units

RECORDS_A_PAYLOAD = 2**17


@dataclass(frozen=True)
class PartReport:
    digest: str
    occupied: int
    admitted: int
    evicted: int


@dataclass(frozen=True)
class _Table:
    spec: ZchSpec
    files: MapFiles
    steps: list[ChainStep]
    reshaped: dict[date, MapRecord]
    """For a day that follows a map of another shape, that map."""
    borrowed: dict[date, MapRecord]
    """For a day whose map cannot be made again, since gc has removed the one before, the oldest that is left. A map
    begun from nothing would be handed on to the newest day, and the model would lose the ids that it lacks."""

    @classmethod
    def of(
        cls, name: str, pipeline: DataPipeline, days: list[date], stored: StoredDays, root: Location, run: str
    ) -> "_Table":
        spec, meaning, reshaped, borrowed = pipeline.zch_tables()[name], pipeline.meaning(), {}, dict[date, MapRecord]()
        records = {day: manifest.maps.get(name) for day, manifest in stored.items()}
        for before, day in pairwise(sorted({*days, *stored})):
            record = borrowed.get(before) if before in days else records[before]
            if day not in days or not record:
                continue
            if not record.chain or record.chain[-1] >= str(day):  # a link is named for its day
                left = next((each for each, own in records.items() if each >= day and own and own.chain), None)
                if left is None or f"features.{pipeline.owner(pipeline.tables[name][0])}" in stored[left].changes(
                    meaning
                ):
                    warn(f"gc has removed the map of {name} for {before}, so that of {day} starts empty.")
                    records[before] = None
                    continue
                record = stored[left].maps[name]
                if record.layout == spec.layout:
                    borrowed[day] = record if left == day else record.model_copy(update={"admitted": 0, "evicted": 0})
            if record.layout != spec.layout:
                say(f"Moving the ids of {name} from {record.layout.rows:,} rows to {spec.layout.rows:,}.")
                reshaped[day] = record
        if borrowed:
            say(f"The oldest map of {name} that gc has left serves for {describe_days(list(borrowed))}.")
        chains = {d: own.chain if own and own.layout == spec.layout else [] for d, own in (records | borrowed).items()}
        steps = plan_chain_steps([day for day in days if day not in borrowed], chains, run)
        return cls(spec, MapFiles(root, name), steps, reshaped, borrowed)

    def handed_down(self, day: date, old_part: int, first_unit: int) -> Iterator[pa.Table]:
        """The records of a part of the old map, for the parts of the new one, as if from the day before."""
        old = self.files.state(self.reshaped[day].layout, self.reshaped[day].chain, old_part)
        for has_row, records in ((True, old.rows[old.rows["key"] >= 0]), (False, old.waiting)):
            for part, own in split_by_group(records, self.spec.layout.part_of(records["key"])):
                for start in range(0, len(own), RECORDS_A_PAYLOAD):
                    payload = pickle.dumps((has_row, own[start : start + RECORDS_A_PAYLOAD]))
                    yield pa.table(
                        [[first_unit + part], [day_to_number(day) - 1], [payload]], schema=CONTRIBUTION_SCHEMA
                    )

    def build(self, part: int, payloads: DayPayloads, todays: Mapping[date, DayContext]) -> Iterator[PartReport]:
        spec, layout, ledger, chain, digest = self.spec, self.spec.layout, None, list[str](), ""
        for step in self.steps:
            dropped = 0
            if step.day in self.reshaped:
                given = list(map(pickle.loads, payloads(step.day - timedelta(1))))
                owners, waiting = (
                    np.concatenate([np.empty(0, ID_RECORD), *(own for has_row, own in given if has_row == kind)])
                    for kind in (True, False)
                )
                ledger = MapUpdater(spec, reshape_state(spec, layout.parts[part], owners, waiting, todays[step.day]))
                dropped, digest = len(owners) - int(ledger.occupied.sum()), ""
            elif ledger is None or step.before != chain:
                ledger, digest = MapUpdater(spec, self.files.state(layout, step.before, part)), ""
            changes, chain = ledger.advance(_counts(payloads, step.day), todays[step.day]), step.after
            self.files.write(chain[-1], part, ledger.state, changes if len(chain) > 1 else None)
            if changes.admitted or changes.evicted or not digest:
                digest = part_digest(ledger.owners)
            yield PartReport(digest, int(ledger.occupied.sum()), changes.admitted, changes.evicted + dropped)


def build_maps(
    pipeline: DataPipeline, counts: DataFrame, days: list[date], stored: StoredDays, root: Location, run: str
) -> dict[date, dict[str, MapRecord]]:
    records: dict[date, dict[str, MapRecord]] = {day: {} for day in days}
    tables = {name: _Table.of(name, pipeline, days, stored, root, run) for name in pipeline.zch_tables()}
    if not tables:
        return records
    for table in tables.values():
        table.files.folder.make_folder()
    units, zone = map_units(pipeline), pipeline.source.timezone
    task_count = sum(table.spec.size for table in tables.values()) // ROWS_PER_PART
    counts = counts.where((F.col("unit") >= 0) & F.col("day").between(day_to_number(days[0]), day_to_number(days[-1])))
    wanting = [unit for unit, (name, _) in enumerate(units) if tables[name].spec.min_mean_multiple]
    means = _mean_counts(counts.where(F.col("unit").isin(wanting)), units, days, task_count) if wanting else {}

    def hand_down(_: int, item: tuple[str, date, int]) -> Iterator[pa.Table]:
        return tables[item[0]].handed_down(item[1], item[2], units.index((item[0], 0)))

    def build(unit: int, payloads: DayPayloads) -> Iterator[pa.Table]:
        name, part = units[unit]
        todays = {day: DayContext(day, zone, means.get((name, day), 0)) for day in days}
        yield tasks.pickle_result((unit, list(tables[name].build(part, payloads, todays))))

    old_parts = [
        (name, day, part)
        for name, table in tables.items()
        for day, record in table.reshaped.items()
        for part in range(len(record.layout.parts))
    ]
    if old_parts:
        counts = counts.union(
            tasks.map_items(counts.sparkSession, old_parts, len(old_parts), hand_down, CONTRIBUTION_SCHEMA)
        )
    reports = dict(tasks.collect_results(process_by_unit(counts, len(units), task_count, build, tasks.RESULT_SCHEMA)))

    for name, table in tables.items():
        for day, record in table.borrowed.items():
            records[day][name] = record
        parts = [reports[unit] for unit, (own, _) in enumerate(units) if own == name]
        for step, *of_day in zip(table.steps, *parts, strict=True):
            records[step.day][name] = MapRecord(
                buckets=table.spec.layout.buckets,
                bucket_rows=table.spec.layout.bucket_rows,
                chain=step.after,
                fingerprint=fingerprint([part.digest for part in of_day]),
                occupied=sum(part.occupied for part in of_day),
                admitted=sum(part.admitted for part in of_day),
                evicted=sum(part.evicted for part in of_day),
            )
    return records


def _counts(payloads: DayPayloads, day: date) -> np.ndarray:
    return merge_counts(np.frombuffer(payload, KEY_COUNT) for payload in payloads(day))


def _mean_counts(
    counts: DataFrame, units: list[tuple[str, int]], days: list[date], task_count: int
) -> dict[tuple[str, date], float]:
    """Over a whole table, so that one very common id does not close its own bucket to newcomers."""

    def add_up(unit: int, payloads: DayPayloads) -> Iterator[pa.Table]:
        tallies = (_counts(payloads, day) for day in days)
        yield tasks.pickle_result((units[unit][0], np.array([(each["count"].sum(), len(each)) for each in tallies])))

    totals: dict[str, np.ndarray] = {}
    for name, own in tasks.collect_results(
        process_by_unit(counts, len(units), task_count, add_up, tasks.RESULT_SCHEMA)
    ):
        totals[name] = totals.get(name, 0) + own
    return {
        (name, day): events / ids
        for name, own in totals.items()
        for day, (events, ids) in zip(days, own.tolist(), strict=True)
        if ids
    }
