"""The `catalogue:` section, and the daily tallies of items that a catalogue is merged from."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from features.columns.column import Column
from features.columns.hashing import hash_texts
from features.columns.side_table import SideTableSchema, required_input_columns
from features.columns.values import DEFAULT_SEPARATOR
from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError, did_you_mean
from features.runtime.sections import Names, Section

ITEM_KEY, EVENT_COUNT, LAST_TIME, LAST_ROW_ID = "__key", "__events", "__time", "__row_id"


class CatalogueSpec(Section):
    item: str
    features: Names = Field([])
    """The item's other features."""
    items: Literal["all", "events", "table"] = "all"
    days: int | None = Field(None, gt=0)
    parts: int = Field(1, gt=0, le=100_000)
    """How many tasks share the items."""

    @model_validator(mode="before")
    @classmethod
    def _just_the_item(cls, given: Any) -> Any:
        return {"item": given} if isinstance(given, str) else given

    def names(self, features: FeatureSet) -> list[str]:
        """The item and those of its features that have begun."""
        return [name for name in dict.fromkeys([self.item, *self.features]) if name in features.stored]

    def columns(self, features: FeatureSet, sides: Sequence[SideTableSchema]) -> list[str]:
        """The raw columns from which, with the side tables, an item's features follow. Its id is the first."""
        own, wanted = features.features[self.item].input[0], features.scoring_inputs(names=self.names(features))
        return list(dict.fromkeys([own, *required_input_columns(wanted, sides, [own])]))

    def check(self, features: FeatureSet, time: str | None) -> None:
        """Against all of a pipeline's features."""
        for key, name in (("item", self.item), *(("features", name) for name in self.features)):
            if name not in features.stored:
                why = "It is a stub." if name in features.features else did_you_mean(name, features.stored, "features")
                raise ValueError(f'catalogue.{key}: no feature "{name}". {why}')
            if time in features.scoring_inputs(names=[name]):
                raise ValueError(f"catalogue.{key}: {name} reads the event's time, which an item does not have.")
        item = features.features[self.item]
        plain = item.type == "id" and not (item.separator or item.is_sequence or item.is_weighted or item.since)
        if not (plain and item.zch) or features.feeders(self.item):
            raise ValueError(
                f"catalogue.item: {self.item} must be one id a row, straight from a column, and with a ZCH table: "
                "{type: id, zch: {size: …}}."
            )


def zero_item_counts(column: str, ids: pa.Array) -> pa.Table:
    """A tally of items of which nothing is known but their ids."""
    never = np.full(len(ids), np.iinfo(np.int64).min)
    return pa.table(
        {
            ITEM_KEY: hash_texts(ids),
            EVENT_COUNT: np.zeros_like(never),
            LAST_TIME: never,
            LAST_ROW_ID: never,
            column: ids,
        }
    )


def merge_item_counts(tallies: Sequence[pa.Table]) -> pa.Table:
    """A row for each key, in their order, with all of its events and the columns of its last one."""
    rows = _end_to_end(tallies).combine_chunks()
    keys = rows[ITEM_KEY].to_numpy()
    order = np.lexsort((rows[LAST_ROW_ID].to_numpy(), rows[LAST_TIME].to_numpy(), keys))
    lasts = np.flatnonzero(np.diff(keys[order], append=-1))
    events = np.diff(np.cumsum(rows[EVENT_COUNT].to_numpy()[order])[lasts], prepend=0)
    return rows.take(order[lasts]).set_column(rows.column_names.index(EVENT_COUNT), EVENT_COUNT, pa.array(events))


def _end_to_end(tables: Sequence[pa.Table]) -> pa.Table:
    """A column that has several types becomes text, from which features read the same values."""
    kinds: dict[str, set[pa.DataType]] = {}
    for table in tables:
        for name in table.column_names:
            kinds.setdefault(name, set()).add(table[name].type)
    mixed = {name for name, own in kinds.items() if len(own) > 1}

    def as_text(table: pa.Table, name: str) -> pa.Array:
        try:
            return Column.of(table, name).text(DEFAULT_SEPARATOR)
        except pa.ArrowException:
            found = " and ".join(sorted(map(str, kinds[name])))
            raise RecmillError(f"catalogue: column {name} holds both {found}. Give it one type.") from None

    alike = [pa.table({n: as_text(each, n) if n in mixed else each[n] for n in each.column_names}) for each in tables]
    return pa.concat_tables(alike, promote_options="default")
