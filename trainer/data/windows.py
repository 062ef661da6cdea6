"""Reads the windows of a plan into pools, in this process or as a remote reader."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, islice, zip_longest

import pyarrow as pa

from features.store.manifest import ROW_ID
from features.store.store import Store
from trainer.config.segments import ReadOrder, Segment, Split
from trainer.data import reader
from trainer.data.plan import RowGroup, Window
from trainer.data.pool import Contents, Filled, Form, Pool
from trainer.data.splits import Dealer, draws


@dataclass(frozen=True)
class Choice:
    """Keeps a segment's own rows of a row group. Negatives of `label` are thinned, or with `positives` left out."""

    label: str
    positives: bool
    order: ReadOrder
    dealers: Mapping[Split, Dealer]

    def of(self, segment: Segment, table: pa.Table) -> pa.Table:
        if self.positives:
            table = table.filter(table[self.label].to_numpy() > 0)
        if segment.split:
            table = table.filter(self.dealers[segment.split].holds(segment.part, table[ROW_ID].to_numpy()))
        if self.order.negative_rate < 1:
            lucky = draws(table[ROW_ID].to_numpy(), self.order.seed, 1) < self.order.negative_rate
            table = table.filter(lucky | (table[self.label].to_numpy() != 0))
        return table


@dataclass(frozen=True)
class Recipe:
    """All that it takes to read any window of an epoch."""

    store: Store
    form: Form
    columns: Sequence[str]
    choice: Choice


@dataclass(frozen=True)
class _Filling:
    """A row group on its way into a pool."""

    group: RowGroup
    choice: Choice
    pool: Pool
    first: int

    def read(self, store: Store, columns: Sequence[str]) -> Filled:
        return self.pool.fill(self.first, self.choice.of(self.group.segment, self.group.read(store, columns)))


Sealed = tuple[Pool, Callable[[int], None]]
"""With what to tell how many of its rows have been taken."""


def sealed_pools(recipe: Recipe, windows: Sequence[Window]) -> Generator[Sealed, None, None]:
    """As batches leave one pool, as many rows are asked for to fill the next. So reading never waits, nor runs away."""
    pools, mixed = [Pool(recipe.form, each.stop - each.start) for each in windows], recipe.choice.order.shuffled
    fillings = [
        _Filling(group, recipe.choice, pool, first)
        for window, pool in zip(windows, pools, strict=True)
        for group, first in zip(window.groups, accumulate((g.rows for g in window.groups), initial=0), strict=False)
    ]
    early = list[Filled]()

    def keeping_up(filled: Iterator[Filled], coming: int, rows: int) -> Callable[[int], None]:
        return lambda taken: early.extend(islice(filled, coming * taken // max(1, rows) - len(early)))

    with closing(reader.read(recipe.store, fillings, recipe.columns)) as filled:
        for window, pool, following in zip_longest(windows, pools, windows[1:]):
            early.extend(islice(filled, len(window.groups) - len(early)))
            pool.seal(early, window.permutation(sum(len(each.places) for each in early)) if mixed else None)
            early.clear()
            yield pool, keeping_up(filled, len(following.groups) if following and mixed else 0, len(pool))


def read_window(recipe: Recipe, window: Window) -> Contents:
    ((pool, _),) = sealed_pools(recipe, [window])
    return pool.contents()
