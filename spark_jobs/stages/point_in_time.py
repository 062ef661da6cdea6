"""Point-in-time features. Events are shuffled by key, and each task carries its keys' state through all the days."""

import pickle
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import reduce
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from features.columns.digests import table_digest
from features.columns.hashing import NO_KEY
from features.columns.ragged import split_by_group
from features.config.pipeline import DataPipeline
from features.config.spec_diff import model_input_spec, without_format_hints
from features.engine.point_in_time import (
    MAX_LATENESS,
    compact_events,
    counted_events,
    empty_events,
    lateness_horizon,
    values_for_day,
)
from features.engine.timelines import row_pointers, timeline_events
from features.io.locations import Location
from features.operators.point_in_time.base import PointInTimeFeature
from features.operators.point_in_time.timeline import TimelineFeature
from features.runtime.console import plural, warn
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.chains import ChainFiles, ChainStep, plan_chain_steps
from features.store.manifest import Manifest, PastRecord
from features.store.suppression import SuppressionList
from spark_jobs.ingest.row_chunks import RowChunk, map_selected_rows
from spark_jobs.ingest.selection import RowSelection
from spark_jobs.runtime import tasks
from spark_jobs.runtime.unit_shuffle import CONTRIBUTION_SCHEMA, DayPayloads, process_by_unit

BLOCK_ROWS = 32_768
FeaturePart = tuple[str, int]
"""A feature, and a part of its keys."""
ANSWERS = pa.schema([("feature", pa.int32()), ("split", pa.int32()), ("block", pa.int64()), ("payload", pa.binary())])


def _packed(table: pa.Table) -> bytes:
    return pickle.dumps(table.combine_chunks())


def basis(pipeline: DataPipeline, name: str, with_hints: bool = False) -> str:
    """A digest of what decides a feature's values, short of its own fitted ones.

    Older stores have digests `with_hints`, which also cover an `encoding` or a `time_format: s`.
    """
    pipeline = pipeline.without(pipeline.absent_on(pipeline.features[name].since or date.min))
    # A timeline's features must have the same events, so they begin anew together.
    names = next((own.features for own in pipeline.timelines.values() if name in own.features), [name])
    upstream, meaning, feeders = (
        pipeline.upstream(names),
        pipeline.meaning(),
        set().union(*map(pipeline.feeders, names)),
    )
    seen = model_input_spec(meaning, upstream, pipeline.labels_read() if upstream & pipeline.past.keys() else ())
    fitted = {each: digest for each, digest in pipeline.fit_fingerprints().items() if each in feeders}
    return fingerprint([seen if with_hints else without_format_hints(seen), fitted])


@dataclass(frozen=True)
class StagedValues:
    """Each row's values, in a staged file for each feature and block of a split's rows."""

    pipeline: DataPipeline
    staging: Location
    files: Mapping[tuple[str, int, int], str]

    def __call__(self, name: str, split: int, ordinals: np.ndarray) -> pa.Array:
        names = [self.files.get((name, split, block)) for block in np.unique(ordinals // BLOCK_ROWS).tolist()]
        tables = [pa.ipc.open_file((self.staging / file).read()).read_all() for file in names if file]
        if not tables:  # none of these rows has a key
            return pa.nulls(len(ordinals))
        found = pa.concat_tables(tables).combine_chunks()
        return found["value"].take(pc.index_in(ordinals, found["ordinal"].chunk(0))).combine_chunks()


@dataclass(frozen=True)
class PointInTimeStage:
    pipeline: DataPipeline
    names: Sequence[str]
    stored: Mapping[date, Manifest]
    root: Location
    staging: Location
    run: str
    keep_state: bool

    @property
    def units(self) -> list[FeaturePart]:
        return [(name, part) for name in self.names for part in range(self.pipeline.past[name].parts)]

    def compute(
        self, selection: RowSelection, days: list[date], outcomes: Sequence[DataFrame] = ()
    ) -> tuple[StagedValues, dict[date, dict[str, PastRecord]]]:
        """`outcomes` have their contributions to the units."""
        pipeline, names, staging, spark = self.pipeline, self.names, self.staging, selection.rows.sparkSession
        units, suppression = self.units, selection.suppression
        digests = {name: basis(pipeline, name) for name in names}
        steps = {
            name: plan_chain_steps(
                days, self._chains(name, digests[name], days), self.run, pipeline.past[name].longest_chain
            )
            for name in names
        }
        files = {name: ChainFiles(self.root / "past" / name) for name in names}
        for own in files.values() if self.keep_state else ():
            own.folder.make_folder()
        notes, keep = tasks.dict_accumulator(spark), self.keep_state

        def carry(unit: int, payloads: DayPayloads) -> Iterator[pa.Table]:
            name, part = units[unit]
            kind = _TimelinePart if isinstance(pipeline.past[name], TimelineFeature) else _Part
            task = kind(pipeline.past[name], names.index(name), part, files[name], pipeline.source.timezone, keep)
            yield from task.run(steps[name], payloads)
            notes.add({(name, part): task.notes})

        def gather(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
            for (number, *block), runs in groupby(
                tasks.split_into_runs(batches, *ANSWERS.names[:3]), key=lambda run: run[0]
            ):
                table = pa.concat_tables(
                    pickle.loads(each) for _, batch in runs for each in batch["payload"].to_pylist()
                )
                file = f"{uuid.uuid4().hex}.arrow"
                with (staging / file).create() as stream, pa.ipc.new_file(stream, table.schema) as writer:
                    writer.write_table(table.combine_chunks())
                yield tasks.pickle_result(((names[number], *block), file))

        task_count = tasks.count_for_bytes(spark, selection.events.size)
        events = map_selected_rows(
            pipeline, selection, lambda rows: _contributions(rows, units, suppression), CONTRIBUTION_SCHEMA
        )
        events = reduce(DataFrame.union, outcomes, events)
        answers = process_by_unit(events, len(units), task_count, carry, ANSWERS)
        answers = answers.repartition(task_count, *ANSWERS.names[:3]).sortWithinPartitions(*ANSWERS.names[:3])
        values = StagedValues(
            pipeline, staging, dict(tasks.collect_results(tasks.map_arrow(answers, gather, tasks.RESULT_SCHEMA)))
        )
        noted = {name: [notes.value[unit] for unit in units if unit[0] == name] for name in names}
        late = [sum(note.late_rows for part in parts for note in part.values()) for parts in noted.values()]
        if keep and (rows := max(late)):
            warn(
                f"{plural(rows, 'row')} had a time over {MAX_LATENESS.days} days before the folder's, so no "
                f"point-in-time values."
            )

        records: dict[date, dict[str, PastRecord]] = {day: {} for day in days}
        for name in names:
            so_far = {
                old.chain[-1]: old.so_far for m in self.stored.values() if (old := m.past.get(name)) and old.chain
            }
            for step in steps[name]:
                of_day = [part[step.day] for part in noted[name] if step.day in part]
                eventful = [note for note in of_day if note.digest]
                digest = fingerprint([note.digest for note in eventful]) if eventful else None
                if isinstance(pipeline.past[name], TimelineFeature):
                    before = so_far.get(step.before[-1]) if step.before else None
                    so_far[step.after[-1]] = fingerprint([before, digest]) if digest else before
                records[step.day][name] = PastRecord(
                    chain=step.after,
                    fingerprint=digests[name],
                    events=digest,
                    so_far=so_far.get(step.after[-1]),
                    latest=max((note.latest for note in eventful), default=None),
                    reach=min((note.reach for note in of_day), default=None),
                )
        return values, records

    def _chains(self, name: str, digest: str, days: list[date]) -> dict[date, list[str]]:
        records = {day: manifest.past.get(name) for day, manifest in self.stored.items()}
        digests = (digest, basis(self.pipeline, name, with_hints=True))
        chains = {
            day: record.chain if record and record.fingerprint in digests else [] for day, record in records.items()
        }
        order, since = sorted({*days, *chains}), self.pipeline.features[name].since or date.min
        for before, day in pairwise(order if self.keep_state else []):
            if day not in days or before in days or before < since or chains[before]:
                continue
            anew = f"if the source still has every day, use --start {max(order[0], since)} --rebuild"
            if (record := records[before]) and not record.chain:
                kept = next((each for each in chains if each > before and chains[each]), max(chains))
                raise RecmillError(
                    f"{name} needs the events before {day}, and gc has removed them. Begin with --start "
                    f"{kept + timedelta(1)}; or, {anew}."
                )
            warn(f"{name} sees no events before {day}, as {before} was built without it. To mend that, {anew}.")
        return chains


def _contributions(rows: RowChunk, units: list[FeaturePart], suppression: SuppressionList) -> pa.Table:
    features, days, output = rows.evaluation.features, rows.place["day"].to_numpy().astype(np.int64), []
    for name in dict.fromkeys(name for name, _ in units):
        events = suppression.in_events(features.table_of(name), rows.evaluation.events(name))
        output.append(contributions_of(events, rows.place, days, units.index((name, 0)), features.past[name]))
    return pa.concat_tables(output)


def contributions_of(
    events: pa.Table, place: pa.Table, days: np.ndarray, first: int, feature: PointInTimeFeature
) -> pa.Table:
    """To a feature's units, which begin at `first`. An outcome's `split` is -1, as it is no row to be given a value."""
    for column in ("time", "split", "ordinal"):
        events = events.append_column(column, place[column])
    keys, parts = events["key"].to_numpy(), feature.parts
    keyed = np.flatnonzero(keys != NO_KEY)
    output = [
        {"unit": first + group % parts, "day": group // parts, "payload": _packed(events.take(members))}
        for group, members in split_by_group(keyed, days[keyed] * parts + keys[keyed] % parts)
    ]
    return pa.Table.from_pylist(output, CONTRIBUTION_SCHEMA)


def _in_source_order(payloads: Iterator[bytes]) -> pa.Table | None:
    if not (tables := list(map(pickle.loads, payloads))):
        return None
    return pa.concat_tables(tables).sort_by([("split", "ascending"), ("ordinal", "ascending")]).combine_chunks()


@dataclass(frozen=True)
class _Note:
    """On one part's rows of a day."""

    late_rows: int
    reach: int
    digest: str
    latest: int


@dataclass
class _Part:
    feature: PointInTimeFeature
    number: int
    part: int
    files: ChainFiles
    zone: str
    keep_state: bool
    notes: dict[date, _Note] = field(default_factory=dict)

    def run(self, steps: list[ChainStep], payloads: DayPayloads) -> Iterator[pa.Table]:
        chain, state = list[str](), empty_events(self.feature)
        for step in steps:
            if step.before != chain:
                state = pa.concat_tables([empty_events(self.feature), *self.files.chain(step.before, self.part)])
            chain, today = step.after, empty_events(self.feature)
            if rows := _in_source_order(payloads(step.day)):
                yield from self._answers(values_for_day(self.feature, state, rows, step.day, self.zone), rows, step.day)
                today = counted_events(rows)
                self.notes[step.day] = self._note(rows, today, step.day)
            state = pa.concat_tables([state, today])
            if len(chain) == 1:
                state = compact_events(self.feature, state, step.day, self.zone)
            if self.keep_state:
                self.files.write_link(chain[-1], self.part, state if len(chain) == 1 else today)

    def _note(self, rows: pa.Table, events: pa.Table, day: date) -> _Note:
        limit, times = lateness_horizon(day, self.zone), rows["time"].to_numpy()
        return _Note(
            late_rows=int(((times < limit) & (rows["split"].to_numpy() >= 0)).sum()),
            reach=int(self.feature.earliest(np.maximum(times.min(keepdims=True), limit), day, self.zone)[0]),
            digest=table_digest(events) if len(events) else "",
            latest=pc.max(events["time"]).as_py() or 0,
        )

    def _answers(self, found: Iterable[pa.Array], rows: pa.Table, day: date) -> Iterator[pa.Table]:
        on_time = (rows["time"].to_numpy() >= lateness_horizon(day, self.zone)) & (rows["split"].to_numpy() >= 0)
        splits, ordinals, first = rows["split"].to_numpy().astype(np.int64), rows["ordinal"].to_numpy(), 0
        for values in found:
            own = np.flatnonzero(on_time[first : first + len(values)])
            output = [
                {
                    "feature": self.number,
                    "split": group >> 32,
                    "block": group & (2**32 - 1),
                    "payload": _packed(pa.table({"ordinal": ordinals[first + members], "value": values.take(members)})),
                }
                for group, members in split_by_group(
                    own, splits[first + own] << 32 | ordinals[first + own] // BLOCK_ROWS
                )
            ]
            yield pa.Table.from_pylist(output, ANSWERS)
            first += len(values)


class _TimelinePart(_Part):
    """Rows get only their clock's pointers, which need no state. So that is read only to make a snapshot."""

    def run(self, steps: list[ChainStep], payloads: DayPayloads) -> Iterator[pa.Table]:
        feature = self.feature
        for step in steps:
            events = empty_events(feature)
            if rows := _in_source_order(payloads(step.day)):
                if not feature.input:
                    yield from self._answers([row_pointers(feature, rows, step.day, self.zone)], rows, step.day)
                events = timeline_events(rows, step.day, self.zone)
                self.notes[step.day] = self._note(rows, events, step.day)
            if len(step.after) == 1:
                earlier = self.files.chain(step.before, self.part)
                events = compact_events(feature, pa.concat_tables([*earlier, events]), step.day, self.zone)
            if self.keep_state:
                self.files.write_link(step.after[-1], self.part, events)
