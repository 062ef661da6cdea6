"""From Kafka's messages to raw columns with their event times. Fields are read as the server reads a request's."""

import codecs
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from features.columns.column import Column, refuse_rows
from features.columns.names import flatten_structs, with_parent_maps
from features.columns.ragged import to_mask
from features.columns.times import HOUR, SECOND, parse_event_times
from features.columns.values import replace_with_null, to_plain_array
from features.config.source import SourceSpec
from features.io.reader import match_column, pick_columns
from features.io.records import extract_fields, group_into_columns
from features.runtime.console import warn
from features.runtime.errors import did_you_mean
from features.store.manifest import TIME
from trainer.stream.dead_letter import (
    FAULTS,
    LONGEST_RECORD,
    OFFSET,
    PART,
    PARTITION,
    Reject,
    by_schema,
    reason_of,
    sifted,
)
from trainer.stream.kafka import Message

FURTHEST_AHEAD = 24 * HOUR
ROWS_TO_JUDGE_BY = 100
SENT = "__sent"


class Decoder:
    """`users` has the fields to read, each with the key of the pipeline file that asks for it."""

    def __init__(self, form: str, source: SourceSpec, users: dict[str, str]) -> None:
        self.form, self.source, self.users = form, source, users
        self._unmet, self._met, self._rows = set(users), set[str](), 0

    def decode(self, messages: Sequence[Message], rejects: list[Reject]) -> list[pa.Table]:
        """With `PLACE` and `TIME`. A field that a message lacks is null."""
        read = self._arrow if self.form == "arrow" else self._json
        tables = by_schema(list(read(messages, rejects))) if messages else []
        self._rows += sum(map(len, tables))
        if self._unmet and self._rows >= ROWS_TO_JUDGE_BY:
            for name in sorted(self._unmet):
                hint = did_you_mean(name, sorted(self._met), "fields")
                warn(f'no message so far has "{name}", which {self.users[name]} needs, so it is null. {hint}')
            self._unmet = set()
        return [own for table in tables for own in sifted(table, self._timed, rejects)]

    def _json(self, messages: Sequence[Message], rejects: list[Reject]) -> Iterator[pa.Table]:
        sound, records = [], []
        for message in messages:
            try:
                record = from_json((message.value or b"").removeprefix(codecs.BOM_UTF8))
            except ValueError as error:
                rejects.append(_reject(message, f"not JSON in UTF-8: {error}"))
                continue
            if isinstance(record, dict):
                sound.append(message)
                records.append(record)
            else:
                rejects.append(_reject(message, 'not one JSON object, such as {"user": 7}'))
        if self._unmet:
            self._met.update(*records[:ROWS_TO_JUDGE_BY])
        yield from self._of_records(sound, records, rejects)

    def _of_records(self, messages: list[Message], records: list[Any], rejects: list[Reject]) -> list[pa.Table]:
        if not records:
            return []
        try:
            fields = extract_fields(records, self.users)
            groups = list(group_into_columns(fields, len(records), ()))
        except FAULTS as error:
            if len(records) == 1:
                rejects.append(_reject(messages[0], reason_of(error)))
                return []
            halves = slice(len(records) // 2), slice(len(records) // 2, None)
            return [table for own in halves for table in self._of_records(messages[own], records[own], rejects)]
        places = np.array([(own.partition, own.offset, 0, own.timestamp) for own in messages])
        return [self._table(columns, places[members]) for members, columns in groups]

    def _arrow(self, messages: Sequence[Message], rejects: list[Reject]) -> Iterator[pa.Table]:
        """Messages of one schema are picked from together, as most have few rows."""
        alike: dict[pa.Schema, list[tuple[Message, pa.Table]]] = {}
        for message in messages:
            try:
                is_file = (value := message.value or b"").startswith(b"ARROW1")
                table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(value).read_all()
                table.validate(full=True)
                alike.setdefault(table.schema.remove_metadata(), []).append((message, table))
            except (pa.ArrowException, OSError, ValueError) as error:
                rejects.append(_reject(message, f"not an Arrow stream with its schema: {reason_of(error)}"))
        for own in alike.values():
            try:
                rows = flatten_structs(pa.concat_tables(table for _, table in own))
                self._met.update(available := with_parent_maps(rows.schema).names)
                picked = pick_columns(rows, {name: "" for name in self.users if match_column(name, available)})
            except FAULTS as error:
                rejects += [_reject(message, reason_of(error)) for message, _ in own]
                continue
            sizes = [len(table) for _, table in own]
            places = np.array([(each.partition, each.offset, 0, each.timestamp) for each, _ in own]).repeat(sizes, 0)
            places[:, 2] = np.concatenate([np.arange(size) for size in sizes])
            yield self._table({name: picked[name] for name in picked.column_names}, places)

    def _table(self, columns: dict[str, pa.Array], places: np.ndarray) -> pa.Table:
        self._unmet -= columns.keys()
        raw = {name: to_plain_array(columns.get(name, pa.nulls(len(places)))) for name in self.users}
        if spellings := self.source.null_values:
            raw = {name: replace_with_null(own, spellings) for name, own in raw.items()}
        return pa.table(raw | dict(zip((PARTITION, OFFSET, PART, SENT), np.ascontiguousarray(places.T), strict=True)))

    def _timed(self, rows: pa.Table) -> pa.Table:
        """Without `source.time`, an event's time is its message's."""
        source, subject = self.source, f"column {self.source.time}" if self.source.time else "Kafka's timestamp"
        if source.time:
            times = parse_event_times(Column.of(rows, source.time), source.timezone, source.time_format).cast(
                pa.int64()
            )
        else:
            times = pa.array((sent := rows[SENT].to_numpy()) * 1000, mask=sent < 0)
        ahead = times.fill_null(0).to_numpy() > time.time() * SECOND + FURTHEST_AHEAD
        refuse_rows(subject, to_mask(times.is_null()), "rows have no time")
        refuse_rows(subject, ahead, "times are over a day from now")
        return rows.drop_columns(SENT).append_column(TIME, times)


def _reject(message: Message, reason: str) -> Reject:
    text = (message.value or b"")[:LONGEST_RECORD].decode(errors="backslashreplace")
    return Reject(message.partition, message.offset, reason if message.value else "the message is empty", text)
