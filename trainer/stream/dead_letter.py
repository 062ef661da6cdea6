"""Rows that know their place in Kafka, and setting aside those that cannot be used."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from features.columns.values import scalar_to_python
from features.runtime.errors import BadValues, RecmillError, excerpt

Result = TypeVar("Result")
PARTITION, OFFSET, PART = "__partition", "__offset", "__part"
"""The last is a row's place within its message."""
PLACE = [PARTITION, OFFSET, PART]
FAULTS = (RecmillError, pa.ArrowException)
LONGEST_RECORD = 4096


@dataclass(frozen=True, order=True)
class Reject:
    partition: int
    offset: int
    reason: str
    record: str
    """The message, or the fields that had been read of it, as JSON."""


def reason_of(error: Exception) -> str:
    if not isinstance(error, BadValues):
        return str(error).strip().splitlines()[0][:500]
    example = f" ({excerpt(error.example)})" if len(error.rows) == 1 and error.example is not None else ""
    return f"{error.subject}: {error.problem}{example}"


def rejects_of(rows: pa.Table, reason: str) -> list[Reject]:
    fields = {name: rows[name] for name in rows.column_names if not name.startswith("__")}
    records = ({name: scalar_to_python(own[row]) for name, own in fields.items()} for row in range(len(rows)))
    texts = (json.dumps(record, default=str, ensure_ascii=False)[:LONGEST_RECORD] for record in records)
    places = zip(rows[PARTITION].to_pylist(), rows[OFFSET].to_pylist(), strict=True)
    return [Reject(*place, reason, text) for place, text in zip(places, texts, strict=True)]


def _untyped_nulls(rows: pa.Table) -> pa.Table:
    """A field that these rows lack has had its type from another message, which may be the one at fault."""
    for number, name in enumerate(rows.column_names):
        if not name.startswith("__") and rows[name].null_count == len(rows):
            rows = rows.set_column(number, name, pa.nulls(len(rows), pa.string()))
    return rows


def sifted(rows: pa.Table, work: Callable[[pa.Table], Result], rejects: list[Reject]) -> list[Result]:
    """What `work` gives for the rows that it does not refuse. Where an error names no rows, halving finds them."""
    while len(rows):
        try:
            return [work(rows)]
        except FAULTS as error:
            if isinstance(error, BadValues) and error.total == len(rows):
                bad = error.rows
            elif (plain := _untyped_nulls(rows)).schema != rows.schema:
                rows = plain
                continue
            elif len(rows) == 1:
                bad = np.zeros(1, np.int64)
            else:
                halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
                return [found for own in halves for found in sifted(own, work, rejects)]
            rejects += rejects_of(rows.take(bad), reason_of(error))
            rows = rows.take(np.delete(np.arange(len(rows)), bad))
    return []


def by_schema(tables: list[pa.Table]) -> list[pa.Table]:
    """As few tables as their types allow. A message's meaning must not depend on the messages beside it."""
    groups: dict[pa.Schema, list[pa.Table]] = {}
    for table in filter(len, tables):
        groups.setdefault(table.schema, []).append(table)
    return [pa.concat_tables(own).combine_chunks() for own in groups.values()]
