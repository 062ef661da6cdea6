"""The store's rows as a stream of global batches, which is the same on every rank and for any number of them."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError
from features.store.manifest import ROW_ID, TIME, Manifest
from features.store.store import Store
from trainer.batch.columns import KeyMaps, required_columns, timeline_columns
from trainer.batch.packed_batch import PackedBatch
from trainer.batch.timelines.stored_logs import StoredEventLogs
from trainer.config.segments import DUE_COLUMN_PREFIX, ReadOrder, Segment, Split
from trainer.data import reader
from trainer.data.plan import Window, batch_ends, concatenate, row_groups, windows
from trainer.data.pool import Form, Pool
from trainer.data.splits import Dealer
from trainer.data.windows import Choice, Recipe, Sealed, sealed_pools

IN_ORDER = ReadOrder()


@dataclass(frozen=True)
class Rows:
    packed: PackedBatch
    others: pa.Table
    """The columns that were asked for beside the features."""
    position: int
    """Where reading goes on after these."""

    def __len__(self) -> int:
        return len(self.packed)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        packed, others = (
            PackedBatch.concat([part.packed for part in parts]),
            concatenate([part.others for part in parts]),
        )
        return cls(packed, others, parts[-1].position)


class Readers(Protocol):
    """Other processes that read windows."""

    def pools(self, recipe: Recipe, windows: Sequence[Window]) -> Generator[Pool, None, None]: ...


class StoredRows:
    """`label` is the one by which negatives are thinned, or with `positives` left out altogether."""

    def __init__(
        self,
        store: Store,
        manifests: Mapping[date, Manifest],
        features: FeatureSet,
        label: str,
        positives: bool = False,
    ) -> None:
        self.store, self.manifests, self.features, self.label = store, manifests, features, label
        self.positives = positives
        self._dealers: dict[Split, Dealer] = {}
        self._logs: StoredEventLogs | None = None
        self.readers: Readers | None = None
        """If it has these, every rank must ask for the same batches."""
        self.expected: set[date] = set()
        """Days that will be read. Their timelines' events are loaded together, and so only once."""

    def logs(self, segments: Sequence[Segment]) -> StoredEventLogs:
        days = {segment.day for segment in segments}
        if not (self._logs and days <= self._logs.days):
            self._logs = None  # its memory is needed
            self._logs = StoredEventLogs(self.store, self.manifests, self.features, days | self.expected)
        return self._logs

    def span(self, segments: Sequence[Segment], columns: Sequence[str] = ()) -> int:
        """How far positions go. A row that is left out has one too, so that none has to be read to find a position."""
        return sum(group.rows for group in row_groups(segments, self.manifests, None, columns))

    def batches(
        self,
        segments: Sequence[Segment],
        others: Sequence[str],
        maps: KeyMaps,
        size: int,
        cost: int | None = None,
        order: ReadOrder = IN_ORDER,
        epoch: int = 0,
        position: int = 0,
    ) -> Generator[Rows, None, None]:
        """Of up to `size` rows and `cost` ids. Keys are looked up in `maps`; other tables' stored rows must hold."""
        groups = row_groups(segments, self.manifests, self.features, others)
        form = Form(
            self.features,
            maps,
            self._listed({group.day for group in groups}),
            list(dict.fromkeys([*others, *timeline_columns(self.features)])),
        )
        needed = self._needed(segments, [*form.others, *required_columns(self.features, maps)], order)
        every = windows(groups, order, epoch)
        planned = [each for each in every if each.stop > position]
        recipe = Recipe(self.store, form, needed, self._choice(segments, order))
        with closing(
            _remotely(self.readers, recipe, planned) if self.readers else sealed_pools(recipe, planned)
        ) as pools:
            for rows in _in_batches(planned, pools, size, cost, position):
                spans = self.features.timelines and self.logs(segments).spans(rows.others)
                yield replace(rows, packed=replace(rows.packed, timelines=spans)) if spans else rows

    def tables(self, segments: Sequence[Segment], columns: Sequence[str]) -> Generator[pa.Table, None, None]:
        """A row group at a time, as stored."""
        groups, needed = (
            row_groups(segments, self.manifests, self.features, columns),
            self._needed(segments, columns, IN_ORDER),
        )
        choice = self._choice(segments, IN_ORDER)
        with closing(reader.read(self.store, groups, needed)) as tables:
            for group, table in zip(groups, tables, strict=True):
                yield choice.of(group.segment, table)

    def _listed(self, read: set[date]) -> set[str]:
        """A feature that a day lacks counts too, as its missing value may be a list."""
        days = [self.manifests[day] for day in read]
        lists = {name for day in days for name, column in day.columns.items() if column.type.startswith("list")}
        return lists.union(*(self.features.absent_on(day.day) for day in days))

    def _needed(self, segments: Sequence[Segment], columns: Sequence[str], order: ReadOrder) -> list[str]:
        thinned = order.negative_rate < 1 or self.positives
        needed = [*columns, *[ROW_ID] * (thinned or any(each.split for each in segments)), *[self.label] * thinned]
        self._require(segments, needed)
        return list(dict.fromkeys(needed))

    def _require(self, segments: Sequence[Segment], columns: list[str]) -> None:
        for day in (segment.day for segment in segments if self.manifests[segment.day].rows):
            absent = self.features.absent_on(day)
            for name in (name for name in columns if not name.startswith(DUE_COLUMN_PREFIX)):
                if name not in self.manifests[day].columns and name.partition("__")[0] not in absent:
                    raise RecmillError(f"{day} was built without the column {name}. Run recmill fg with --rebuild.")

    def _choice(self, segments: Sequence[Segment], order: ReadOrder) -> Choice:
        splits = {segment.split for segment in segments if segment.split}
        for split in splits - self._dealers.keys():
            first, last = split.days or (date.max, date.min)
            days = [Segment(day) for day in self.manifests if first <= day <= last]
            self._dealers[split] = Dealer(split, self.tables(days, [TIME, ROW_ID, split.by or ROW_ID]))
        return Choice(self.label, self.positives, order, {split: self._dealers[split] for split in splits})


def _remotely(readers: Readers, recipe: Recipe, planned: Sequence[Window]) -> Generator[Sealed, None, None]:
    with closing(readers.pools(recipe, planned)) as pools:
        for pool in pools:
            yield pool, lambda _: None


def _in_batches(
    planned: Sequence[Window], pools: Iterator[Sealed], size: int, cost: int | None, position: int
) -> Iterator[Rows]:
    held = list[Rows]()
    for window, (pool, taken) in zip(planned, pools, strict=True):
        first = start = min(max(0, position - window.start), len(pool))
        carried = sum(map(len, held))
        ends = batch_ends(carried + len(pool) - first, size, cost, partial(_costs, held, pool, first))
        for number, stop in enumerate([*(end - carried + first for end in ends), len(pool)]):
            if stop > start:
                held.append(Rows(pool.take(slice(start, stop)), pool.others[start:stop], window.start + stop))
            if number < len(ends):
                yield Rows.joined(held)
                held, start = [], stop
                taken(stop)
        pool.release()
    if held:
        yield Rows.joined(held)


def _costs(held: list[Rows], pool: Pool, first: int) -> np.ndarray:
    return np.concatenate([*(rows.packed.lengths.sum(0) for rows in held), pool.costs()[first:]])
