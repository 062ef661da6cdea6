"""Point-in-time features. Events are shuffled by key, and each task carries its keys' state through all the days."""

import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from features.console import counted, warn
from features.digests import digest_of
from features.errors import RecmillError
from features.evaluation import NO_KEY
from features.locations import Location
from features.meanings import as_a_model_sees
from features.operators.past import PastFeature
from features.pipeline import DataPipeline
from features.point_in_time import LATENESS, compacted, events_of, horizon, look_back, no_events
from features.ragged import grouped
from features.settings import fingerprint
from features.store.chains import ChainFiles, Step, plan_steps
from features.store.manifest import Manifest, PastRecord
from spark_jobs import tasks
from spark_jobs.carried_state import CONTRIBUTION, Payloads, day_by_day
from spark_jobs.selection import Selection
from spark_jobs.whole_rows import Rows, over_rows

BLOCK_ROWS = 32_768
ANSWERS = pa.schema([("feature", pa.int32()), ("split", pa.int32()), ("block", pa.int64()), ("payload", pa.binary())])


def _packed(table: pa.Table) -> bytes:
    return pickle.dumps(table.combine_chunks())


def basis(pipeline: DataPipeline, name: str) -> str:
    """A digest of what decides a feature's values, short of its own fitted ones."""
    pipeline = pipeline.without(pipeline.absent_on(pipeline.features[name].since or date.min))
    upstream, meaning = pipeline.upstream([name]), pipeline.meaning()
    seen = as_a_model_sees(meaning, upstream, pipeline.labels_read() if upstream & pipeline.past.keys() else ())
    fitted = {each: digest for each, digest in pipeline.fit_fingerprints().items() if each in pipeline.feeders(name)}
    return fingerprint([seen, fitted])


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
class PastJob:
    pipeline: DataPipeline
    names: Sequence[str]
    stored: Mapping[date, Manifest]
    root: Location
    staging: Location
    run: str
    keep_state: bool

    def compute(self, selection: Selection, days: list[date]) -> tuple[StagedValues, dict[date, dict[str, PastRecord]]]:
        pipeline, names, staging, spark = self.pipeline, self.names, self.staging, selection.rows.sparkSession
        units = [(name, part) for name in names for part in range(pipeline.past[name].parts)]
        digests = {name: basis(pipeline, name) for name in names}
        steps = {name: plan_steps(days, self._chains(name, digests[name], days), self.run) for name in names}
        files = {name: ChainFiles(self.root / "past" / name) for name in names}
        for own in files.values() if self.keep_state else ():
            own.folder.make_folder()
        notes, keep = tasks.notebook(spark), self.keep_state

        def carry(unit: int, payloads: Payloads) -> Iterator[pa.Table]:
            name, part = units[unit]
            task = _Part(pipeline.past[name], names.index(name), part, files[name], pipeline.source.timezone, keep)
            yield from task.run(steps[name], payloads)
            notes.add({(name, part): task.notes})

        def gather(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
            for (number, *block), runs in groupby(tasks.runs(batches, *ANSWERS.names[:3]), key=lambda run: run[0]):
                table = pa.concat_tables(
                    pickle.loads(each) for _, batch in runs for each in batch["payload"].to_pylist()
                )
                file = f"{uuid.uuid4().hex}.arrow"
                with (staging / file).create() as stream, pa.ipc.new_file(stream, table.schema) as writer:
                    writer.write_table(table.combine_chunks())
                yield tasks.pickled(((names[number], *block), file))

        task_count = tasks.for_bytes(spark, selection.events.size)
        events = over_rows(pipeline, selection, lambda rows: _contributions(rows, units), CONTRIBUTION)
        answers = day_by_day(events, len(units), task_count, carry, ANSWERS)
        answers = answers.repartition(task_count, *ANSWERS.names[:3]).sortWithinPartitions(*ANSWERS.names[:3])
        values = StagedValues(pipeline, staging, dict(tasks.results(tasks.map_arrow(answers, gather, tasks.PICKLED))))
        noted = {name: [notes.value[unit] for unit in units if unit[0] == name] for name in names}
        late = [sum(note.late_rows for part in parts for note in part.values()) for parts in noted.values()]
        if keep and (rows := max(late)):
            warn(
                f"{counted(rows, 'row')} had a time over {LATENESS.days} days before the folder's, so no "
                f"point-in-time values."
            )

        records: dict[date, dict[str, PastRecord]] = {day: {} for day in days}
        for name in names:
            for step in steps[name]:
                of_day = [part[step.day] for part in noted[name] if step.day in part]
                eventful = [note for note in of_day if note.digest]
                records[step.day][name] = PastRecord(
                    chain=step.after,
                    fingerprint=digests[name],
                    events=fingerprint([note.digest for note in eventful]) if eventful else None,
                    latest=max((note.latest for note in eventful), default=None),
                    reach=min((note.reach for note in of_day), default=None),
                )
        return values, records

    def _chains(self, name: str, digest: str, days: list[date]) -> dict[date, list[str]]:
        records = {day: manifest.past.get(name) for day, manifest in self.stored.items()}
        chains = {
            day: record.chain if record and record.fingerprint == digest else [] for day, record in records.items()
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


def _contributions(rows: Rows, units: list[tuple[str, int]]) -> pa.Table:
    output, days = [], rows.place["day"].to_numpy().astype(np.int64)
    for name in dict.fromkeys(name for name, _ in units):
        events, parts = rows.evaluation.events(name), rows.evaluation.features.past[name].parts
        for column in ("time", "split", "ordinal"):
            events = events.append_column(column, rows.place[column])
        keys = events["key"].to_numpy()
        keyed, first = np.flatnonzero(keys != NO_KEY), units.index((name, 0))
        for group, members in grouped(keyed, days[keyed] * parts + keys[keyed] % parts):
            output.append(
                {"unit": first + group % parts, "day": group // parts, "payload": _packed(events.take(members))}
            )
    return pa.Table.from_pylist(output, CONTRIBUTION)


@dataclass(frozen=True)
class _Note:
    """On one part's rows of a day."""

    late_rows: int
    reach: int
    digest: str
    latest: int


@dataclass
class _Part:
    feature: PastFeature
    number: int
    part: int
    files: ChainFiles
    zone: str
    keep_state: bool
    notes: dict[date, _Note] = field(default_factory=dict)

    def run(self, steps: list[Step], payloads: Payloads) -> Iterator[pa.Table]:
        chain, state = list[str](), no_events(self.feature)
        for step in steps:
            if step.before != chain:
                state = pa.concat_tables([no_events(self.feature), *self.files.chain(step.before, self.part)])
            chain, today = step.after, no_events(self.feature)
            if tables := list(map(pickle.loads, payloads(step.day))):
                rows = (
                    pa.concat_tables(tables)
                    .sort_by([("split", "ascending"), ("ordinal", "ascending")])
                    .combine_chunks()
                )
                yield from self._answers(state, rows, step.day)
                today = events_of(rows)
                self.notes[step.day] = self._note(rows["time"].to_numpy(), today, step.day)
            state = pa.concat_tables([state, today])
            if len(chain) == 1:
                state = compacted(self.feature, state, step.day, self.zone)
            if self.keep_state:
                self.files.write_link(chain[-1], self.part, state if len(chain) == 1 else today)

    def _note(self, times: np.ndarray, events: pa.Table, day: date) -> _Note:
        limit = horizon(day, self.zone)
        return _Note(
            late_rows=int((times < limit).sum()),
            reach=int(self.feature.earliest(np.maximum(times.min(keepdims=True), limit), day, self.zone)[0]),
            digest=digest_of(events) if len(events) else "",
            latest=pc.max(events["time"]).as_py() or 0,
        )

    def _answers(self, state: pa.Table, rows: pa.Table, day: date) -> Iterator[pa.Table]:
        on_time = rows["time"].to_numpy() >= horizon(day, self.zone)
        splits, ordinals, first = rows["split"].to_numpy().astype(np.int64), rows["ordinal"].to_numpy(), 0
        for values in look_back(self.feature, state, rows, day, self.zone):
            own = np.flatnonzero(on_time[first : first + len(values)])
            output = [
                {
                    "feature": self.number,
                    "split": group >> 32,
                    "block": group & (2**32 - 1),
                    "payload": _packed(pa.table({"ordinal": ordinals[first + members], "value": values.take(members)})),
                }
                for group, members in grouped(own, splits[first + own] << 32 | ordinals[first + own] // BLOCK_ROWS)
            ]
            yield pa.Table.from_pylist(output, ANSWERS)
            first += len(values)
