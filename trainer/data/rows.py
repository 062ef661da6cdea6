"""The store's rows as a stream of global batches, which is the same on every rank and for any number of them."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import accumulate, islice, zip_longest

import numpy as np
import pyarrow as pa

from features.errors import RecmillError
from features.feature_set import FeatureSet
from features.store import Store
from features.store.manifest import ROW_ID, TIME, Manifest
from trainer.data import reader
from trainer.data.packed import Packed
from trainer.data.plan import RowGroup, Window, batch_ends, concatenate, row_groups, windows
from trainer.data.pool import Filled, Form, Pool
from trainer.data.splits import Dealer, draws
from trainer.examples import Maps, columns_for
from trainer.segments import Order, Segment, Split

IN_ORDER = Order()


@dataclass(frozen=True)
class Rows:
    packed: Packed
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
        packed, others = Packed.joined([part.packed for part in parts]), concatenate([part.others for part in parts])
        return cls(packed, others, parts[-1].position)


@dataclass(frozen=True)
class _Filling:
    """A row group on its way into a pool."""

    group: RowGroup
    choose: Callable[[pa.Table], pa.Table]
    pool: Pool
    first: int

    def read(self, store: Store, columns: Sequence[str]) -> Filled:
        return self.pool.fill(self.first, self.choose(self.group.read(store, columns)))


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
        form = Form(self.features, maps, self._listed(segments), list(dict.fromkeys(others)))
        needed = self._needed(segments, [*form.others, *columns_for(self.features, maps)], order)
        planned = windows(row_groups(segments, self.manifests, self.features), order, epoch)
        pools = [(each, Pool(form, each.stop - each.start)) for each in planned if each.stop > position]
        fillings = [
            _Filling(group, self._chooser(group.segment, order), pool, first)
            for window, pool in pools
            for group, first in zip(window.groups, accumulate((g.rows for g in window.groups), initial=0), strict=False)
        ]
        with closing(reader.read(self.store, fillings, needed)) as filled:
            yield from _in_batches(pools, filled, size, cost, order.shuffled, position)

    def tables(self, segments: Sequence[Segment], columns: Sequence[str]) -> Generator[pa.Table, None, None]:
        """A row group at a time, as stored."""
        groups, needed = row_groups(segments, self.manifests, self.features), self._needed(segments, columns, IN_ORDER)
        with closing(reader.read(self.store, groups, needed)) as tables:
            for group, table in zip(groups, tables, strict=True):
                yield self._chooser(group.segment, IN_ORDER)(table)

    def _listed(self, segments: Sequence[Segment]) -> set[str]:
        """A feature that a day lacks counts too, as its missing value may be a list."""
        days = [self.manifests[segment.day] for segment in segments if self.manifests[segment.day].rows]
        lists = {name for day in days for name, column in day.columns.items() if column.type.startswith("list")}
        return lists.union(*(self.features.absent_on(day.day) for day in days))

    def _needed(self, segments: Sequence[Segment], columns: Sequence[str], order: Order) -> list[str]:
        thinned = order.negative_rate < 1
        needed = [*columns, *[ROW_ID] * (thinned or any(each.split for each in segments)), *[self.label] * thinned]
        self._require(segments, needed)
        return list(dict.fromkeys(needed))

    def _require(self, segments: Sequence[Segment], columns: list[str]) -> None:
        for day in (segment.day for segment in segments if self.manifests[segment.day].rows):
            absent = self.features.absent_on(day)
            for name in columns:
                if name not in self.manifests[day].columns and name.partition("__")[0] not in absent:
                    raise RecmillError(f"{day} was built without the column {name}. Run recmill fg with --rebuild.")

    def _chooser(self, segment: Segment, order: Order) -> Callable[[pa.Table], pa.Table]:
        """What keeps the segment's own rows of a row group, in any thread."""
        if (split := segment.split) and split not in self._dealers:
            first, last = split.days or (date.max, date.min)
            days = [Segment(day) for day in self.manifests if first <= day <= last]
            self._dealers[split] = Dealer(split, self.tables(days, [TIME, ROW_ID, split.by or ROW_ID]))
        return partial(self._chosen, segment, order)

    def _chosen(self, segment: Segment, order: Order, table: pa.Table) -> pa.Table:
        if segment.split:
            table = table.filter(self._dealers[segment.split].holds(segment.part, table[ROW_ID].to_numpy()))
        if order.negative_rate < 1:
            lucky = draws(table[ROW_ID].to_numpy(), order.seed, 1) < order.negative_rate
            table = table.filter(lucky | (table[self.label].to_numpy() != 0))
        return table


def _in_batches(
    pools: list[tuple[Window, Pool]], filled: Iterator[Filled], size: int, cost: int | None, mixed: bool, position: int
) -> Iterator[Rows]:
    """As batches leave one pool, as many rows are asked for to fill the next. So reading never waits, nor runs away."""
    held, early = list[Rows](), list[Filled]()
    for (window, pool), following in zip_longest(pools, pools[1:]):
        own, early = [*early, *islice(filled, len(window.groups) - len(early))], []
        pool.seal(own, window.permutation(sum(len(each.places) for each in own)) if mixed else None)
        del own
        first = start = min(max(0, position - window.start), len(pool))
        carried, coming = sum(map(len, held)), len(following[0].groups) if following and mixed else 0

        ends = batch_ends(carried + len(pool) - first, size, cost, partial(_costs, held, pool, first))
        for number, stop in enumerate([*(end - carried + first for end in ends), len(pool)]):
            if stop > start:
                held.append(Rows(pool.take(slice(start, stop)), pool.others[start:stop], window.start + stop))
            if number < len(ends):
                yield Rows.joined(held)
                held, start = [], stop
                early += islice(filled, coming * stop // max(1, len(pool)) - len(early))
        pool.release()
    if held:
        yield Rows.joined(held)


def _costs(held: list[Rows], pool: Pool, first: int) -> np.ndarray:
    return np.concatenate([*(rows.packed.lengths.sum(0) for rows in held), pool.costs()[first:]])
