"""The catalogue as it stood on a day: the days' tallies merged, the item table's ids added, and features computed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from features.columns.hashing import hash_texts
from features.columns.ragged import as_array
from features.columns.side_table import SideTable, stored_key_column
from features.config.catalogue import CatalogueSpec
from features.config.feature_set import FeatureSet
from features.config.pipeline import DataPipeline
from features.engine.feature_engine import FeatureEngine
from features.engine.point_in_time import compact_events, empty_events
from features.runtime.errors import RecmillError
from features.store.chains import ChainFiles
from features.store.item_counts import EVENT_COUNT, ITEM_KEY, merge_item_counts, zero_item_counts
from features.store.manifest import Manifest
from features.store.store import Store
from features.zch.counts import find_in_sorted
from trainer.config.segments import Segment
from trainer.serving.inputs.point_in_time import PointInTimeState
from trainer.serving.stored.export import StateClock


class OtherCatalogue(RecmillError):
    def __init__(self, day: date) -> None:
        super().__init__(f"{day} was built without this `catalogue:`. Run recmill fg with --rebuild.")


def require_tally(manifest: Manifest, spec: CatalogueSpec, features: FeatureSet) -> None:
    """That a day with rows has one, with the columns of the features that had begun by then."""
    own, columns = manifest.catalogue, spec.columns(features.without(features.absent_on(manifest.day)), manifest.sides)
    alike = own and (own.item, own.columns[0]) == (spec.item, columns[0]) and {*columns} <= {*own.columns}
    if manifest.rows and not alike:
        raise OtherCatalogue(manifest.day)


@dataclass(frozen=True)
class Catalogue:
    """In the order of the items' keys."""

    keys: np.ndarray
    events: np.ndarray
    raw: pa.Table
    """The ids as text, and then the columns that only events tell of them."""
    stored: Mapping[str, pa.Array]
    """Their features, as partitions would hold them."""

    def __len__(self) -> int:
        return len(self.keys)

    def places(self, keys: np.ndarray) -> np.ndarray:
        """-1 for one that is not there."""
        return find_in_sorted(keys, self.keys)


@dataclass(frozen=True)
class Moment:
    """What is known of the items."""

    day: date
    """The one whose side tables hold."""
    events_until: date
    state_until: date
    """For point-in-time features."""
    learnt: Sequence[date] = ()
    """Days whose items must all be there, as they are trained on."""


class Catalogues:
    """A model is trained and judged on the catalogue that it would have served with: that of the day before.

    Where a day is cut or split, or days are shuffled together, that cannot be had, and their events count.
    """

    def __init__(
        self, data: DataPipeline, store: Store, manifests: Mapping[date, Manifest], aside: Collection[date]
    ) -> None:
        assert data.catalogue
        self.spec: CatalogueSpec = data.catalogue
        self.data, self.store, self.manifests, self.aside = data, store, manifests, aside
        self._files = ChainFiles(store.root / "catalogue" / self.spec.item)
        self._merged, self._sides = (list[date](), list[pa.Table]()), dict[str, SideTable]()

    def window(self, last: date, days: int | None = None) -> list[date]:
        """Those whose events count: by default `catalogue.days` of them."""
        first = last - timedelta(count - 1) if (count := days or self.spec.days) else date.min
        return [d for d, own in self.manifests.items() if first <= d <= last and own.rows and d not in self.aside]

    def for_training(self, segments: Sequence[Segment]) -> Moment:
        first, last = segments[0], segments[-1]
        whole_day = len(segments) == 1 and not (last.stop or last.split)
        until = self._day_before(last.day) if whole_day else last.day
        return Moment(last.day, until, first.day - timedelta(1), [each.day for each in segments])

    def for_judging(self, segments: Sequence[Segment]) -> Moment:
        first = segments[0]
        day = segments[-1].day if first.split else first.day
        return Moment(day, day if first.split or first.start else self._day_before(day), first.day - timedelta(1))

    def _day_before(self, day: date) -> date:
        """Or the day itself, if there is no earlier tally."""
        before = day - timedelta(1)
        return before if any(self.manifests[own].catalogue for own in self.window(before)) else day

    def of(self, moment: Moment, features: FeatureSet, names: list[str]) -> Catalogue:
        manifest, source = self.manifests[moment.day], self.data.source
        self._sides = {own.folder: self._sides.get(own.folder) or self.store.side_table(own) for own in manifest.sides}
        sides, spec = list(self._sides.values()), self.spec.model_copy(update={"features": names})
        require_tally(manifest, spec, features)
        columns = spec.columns(features, sides)
        raw = (rows := self._rows(moment, columns, sides)).select(columns)
        for side in sides:
            raw = side.attach(raw)
        decimals = {name: join.decimal for join, own in zip(source.joins, sides, strict=False) for name in own.columns}
        past = self._past(features, names, moment.state_until)
        try:
            stored = FeatureEngine(features, raw, past, decimals | dict.fromkeys(columns, source.decimal)).columns(
                names
            )
        except RecmillError as error:
            raise RecmillError(f"The catalogue of {moment.day}: {error}") from None
        return Catalogue(rows[ITEM_KEY].to_numpy().copy(), rows[EVENT_COUNT].to_numpy(), rows.select(columns), stored)

    def _rows(self, moment: Moment, columns: list[str], sides: list[SideTable]) -> pa.Table:
        own, told = columns[0], [day for day in moment.learnt if day <= moment.events_until]
        tallies = self._tallies(sorted({*self.window(moment.events_until), *told}), own)
        table = next((side for side in sides if side.key == [own]), None)
        if table is None and self.spec.items == "table":
            raise RecmillError(f"catalogue.items is table, and no table in source.joins has the key {own}.")
        bare = [as_array(each[own]) for day in moment.learnt if day not in told for each in self._of_day(day, own)]
        if table is not None and self.spec.items != "events":
            bare.append(as_array(table.rows[stored_key_column(0)]))
            if self.spec.items == "table" and not moment.learnt:
                tallies = [each.filter(np.isin(each[ITEM_KEY].to_numpy(), hash_texts(bare[-1]))) for each in tallies]
        tallies = [*tallies, *(zero_item_counts(own, ids) for ids in bare)]
        if not sum(map(len, tallies)):
            raise RecmillError(f"The catalogue of {moment.day} is empty: no row has a value in column {own}.")
        rows = merge_item_counts(tallies)
        for name in (name for name in columns if name not in rows.column_names):
            rows = rows.append_column(name, pa.nulls(len(rows)))
        return rows

    def _of_day(self, day: date, column: str) -> list[pa.Table]:
        """Nothing, if it was built without this catalogue."""
        record = self.manifests[day].catalogue
        if not (record and (record.item, record.columns[0]) == (self.spec.item, column)):
            return []
        return [self._files.read_link(record.name, part) for part, items in enumerate(record.items) if items]

    def _tallies(self, days: list[date], column: str) -> list[pa.Table]:
        """Merged. Going on by a day reads just that day."""
        done, tallies = self._merged if self._merged[0] == days[: len(self._merged[0])] else ([], [])
        for day in days[len(done) :]:
            tallies = [*tallies, *self._of_day(day, column)]
            if tallies and (day == days[-1] or sum(map(len, tallies[1:])) > 4 * len(tallies[0])):
                tallies = [merge_item_counts(tallies)]
        self._merged = days, tallies
        return tallies

    def _past(self, features: FeatureSet, names: list[str], day: date) -> PointInTimeState:
        before = next((self.manifests[each].past for each in reversed(list(self.manifests)) if each <= day), {})
        events, zone = {}, self.data.source.timezone
        for name in features.with_dependencies(names) & features.point_in_time.keys():
            feature, files = features.point_in_time[name], ChainFiles(self.store.root / "past" / name)
            chain = before[name].chain if name in before else []
            links = (link for part in range(feature.parts) for link in files.read_chain(chain, part))
            events[name] = compact_events(feature, pa.concat_tables([empty_events(feature), *links]), day, zone)
        return PointInTimeState(StateClock(None, None, zone, day), events)
