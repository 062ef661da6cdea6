"""The store's rows as a stream of global batches, which is the same on every rank and for any number of them."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from itertools import pairwise

import numpy as np
import pyarrow as pa

from features.errors import RecmillError
from features.feature_set import FeatureSet
from features.ragged import Ragged
from features.store import Store
from features.store.manifest import ROW_ID, TIME, Manifest
from trainer.data import reader
from trainer.data.plan import POSITION, RowGroup, concatenate, in_batches, row_groups, windows
from trainer.data.splits import Dealer, draws
from trainer.examples import Examples, Maps, columns_for
from trainer.segments import Order, Segment, Split

IN_ORDER = Order()


@dataclass(frozen=True)
class Rows:
    examples: Examples
    others: pa.Table
    """The columns that were asked for beside the features."""
    position: int
    """Where reading goes on after these."""

    def __len__(self) -> int:
        return len(self.examples)


class StoredRows:
    """`label` is the one by which negatives are thinned."""

    def __init__(self, store: Store, manifests: Mapping[date, Manifest], features: FeatureSet, label: str) -> None:
        self.store, self.manifests, self.features, self.label = store, manifests, features, label
        self._dealers: dict[Split, Dealer] = {}

    def span(self, segments: Sequence[Segment]) -> int:
        """How far positions go. A row that is left out has one too, so that none has to be read to find a position."""
        return sum(self.manifests[segment.day].rows for segment in segments)

    def batches(
        self,
        segments: Sequence[Segment],
        others: Sequence[str],
        maps: Maps,
        size: int,
        cost: int | None = None,
        order: Order = IN_ORDER,
        epoch: int = 0,
        position: int = 0,
    ) -> Generator[Rows, None, None]:
        """Of up to `size` rows and `cost` ids. Keys are looked up in `maps`; other tables' stored rows must hold."""
        features, others = self.features, list(dict.fromkeys(others))
        columns = columns_for(features, maps)
        embedded = [name if name in columns else f"{name}__key" for own in features.tables.values() for name in own]

        def costs(table: pa.Table) -> np.ndarray:
            return sum((Ragged.leaves(table[name]).lengths for name in embedded), np.zeros(len(table), np.int64))

        with closing(self.tables(segments, [*others, *columns], order, epoch, position)) as tables:
            for table, edges in in_batches(tables, size, cost, costs):
                examples, beside = Examples.of(table, features, maps), table.select(others)
                positions = table[POSITION].to_numpy()
                for start, stop in pairwise(edges):
                    yield Rows(examples[start:stop], beside[start:stop], int(positions[stop - 1]) + 1)

    def tables(
        self,
        segments: Sequence[Segment],
        columns: Sequence[str],
        order: Order = IN_ORDER,
        epoch: int = 0,
        position: int = 0,
    ) -> Generator[pa.Table, None, None]:
        """A window of row groups at a time, with each row's `POSITION`."""
        thinned = order.negative_rate < 1
        needed = [*columns, *[ROW_ID] * (thinned or any(each.split for each in segments)), *[self.label] * thinned]
        needed = list(dict.fromkeys(needed))
        self._require(segments, needed)
        planned = windows(row_groups(segments, self.manifests, self.features), order, epoch)
        left = [window for window in planned if window.stop > position]
        with closing(reader.read(self.store, [group for window in left for group in window.groups], needed)) as read:
            for window in left:
                table = concatenate([self._chosen(next(read), group, order) for group in window.groups])
                table = table.take(window.permutation(len(table))) if order.shuffled else table
                table = table.append_column(POSITION, pa.array(window.start + np.arange(len(table))))
                yield table[max(0, position - window.start) :]

    def _require(self, segments: Sequence[Segment], columns: list[str]) -> None:
        for day in (segment.day for segment in segments if self.manifests[segment.day].rows):
            absent = self.features.absent_on(day)
            for name in columns:
                if name not in self.manifests[day].columns and name.partition("__")[0] not in absent:
                    raise RecmillError(f"{day} was built without the column {name}. Run recmill fg with --rebuild.")

    def _chosen(self, table: pa.Table, group: RowGroup, order: Order) -> pa.Table:
        if split := group.segment.split:
            if split not in self._dealers:
                first, last = split.days or (date.max, date.min)
                days = [Segment(day) for day in self.manifests if first <= day <= last]
                self._dealers[split] = Dealer(split, self.tables(days, [TIME, ROW_ID, split.by or ROW_ID]))
            table = table.filter(self._dealers[split].holds(group.segment.part, table[ROW_ID].to_numpy()))
        if order.negative_rate < 1:
            lucky = draws(table[ROW_ID].to_numpy(), order.seed, 1) < order.negative_rate
            table = table.filter(lucky | (table[self.label].to_numpy() != 0))
        return table
