"""An exported retrieval model, opened for recommending."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from features.columns.column import Column
from features.columns.names import with_parent_maps
from features.columns.ragged import Ragged, to_mask
from features.io.reader import match_column, pick_columns
from features.io.records import extract_fields, group_into_columns
from features.io.user_tables import as_table
from features.runtime.errors import BadValues, RecmillError
from trainer.batch.columns import FeatureColumns
from trainer.config.sections.retrieval import CANDIDATES
from trainer.models.retrieval.tdm import TDM
from trainer.serving.brought_items import brought_items
from trainer.serving.devices import Devices
from trainer.serving.inputs import Columns, MissingColumn
from trainer.serving.items import INDEX, ITEMS, SEEN, VECTORS, Items, Seen, ranks_only
from trainer.serving.reranking import Reranker
from trainer.serving.scorer import Scorer
from trainer.serving.search import Beam, Index, Searcher
from trainer.serving.stored import Export
from trainer.serving.towers import Towers

Answer = tuple[np.ndarray, np.ndarray]
"""Places in the catalogue, and their scores."""


@dataclass(frozen=True)
class RecommendOptions:
    k: int = 10
    keep_seen: bool = False
    ranker: Scorer | None = None
    candidates: int = CANDIDATES
    """How many the ranker is given, or `k` if that is more."""

    def __post_init__(self) -> None:
        for name in (name for name in ("k", "candidates") if not _is_a_count(getattr(self, name))):
            raise RecmillError(f"{name} must be a whole number of 1 or more, not {getattr(self, name)!r}.")


def _is_a_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)


class Recommender(Scorer):
    """As a `Scorer`, it gives the score of each row's user for that row's item."""

    def __init__(self, export: Export, devices: Devices | None = None) -> None:
        if not (record := export.record.retrieval):
            raise ranks_only(export)
        super().__init__(export, devices)
        self.record_of_items, self.towers = record, Towers.of(self.module, export)
        self.items, tensors, model = Items(export.table(ITEMS)), export.tensors(VECTORS), self.towers.model
        self.seen = Seen(**export.tensors(SEEN)) if record.user else None
        vectors = torch.from_numpy(tensors["vectors"]).to(self.device)
        index: Index
        if isinstance(model, TDM):
            index = Beam(model, vectors, tensors["leaves"], model.config.beam)
        else:
            from trainer.serving.index import FaissIndex  # rankers are served without FAISS

            index = FaissIndex(export.read(INDEX), record.index)
        self.searcher = Searcher(model, vectors, index)

    def _user_features(self, keep_seen: bool) -> tuple[str, ...]:
        knows_seen = None if keep_seen else self.record_of_items.user
        return tuple(dict.fromkeys([*self.towers.names["user"], *filter(None, [knows_seen])]))

    def user_needs(self) -> list[str]:
        """The columns that a user's row must have, unless it brings what those would look up."""
        return self.inputs.needs(self._user_features(False))

    def wanted(self, wish: RecommendOptions) -> list[str]:
        return list(dict.fromkeys([*self.inputs.wanted, *(wish.ranker.inputs.wanted if wish.ranker else ())]))

    def recommend(
        self, rows: Any, k: int = 10, *, exclude: Sequence[Sequence[Any]] | None = None, **options: Any
    ) -> pa.Table:
        """A table with each user's `items` and their `scores`, the best first. docs/retrieval.md has the options."""
        for name in options.keys() - {"keep_seen", "ranker", "candidates"}:
            raise RecmillError(f'recommend takes no "{name}". It takes k, exclude, keep_seen, ranker and candidates.')
        wish = RecommendOptions(k, **options)
        if not (isinstance(rows, list) and all(isinstance(row, Mapping) for row in rows)):
            raw = as_table(rows)
            return self.as_table(self.of_table(raw, self._listed(exclude, len(raw)), wish))
        fields, answers = extract_fields(rows, self.wanted(wish)), dict[int, Answer]()
        excluded, optional = self._listed(exclude, len(rows)), {*self.inputs.optional}
        optional |= wish.ranker.inputs.optional if wish.ranker else set()
        for members, columns in group_into_columns(fields, len(rows), optional) if rows else ():
            try:
                answers |= zip(
                    members.tolist(), self.of_columns(columns, [excluded[n] for n in members], wish), strict=True
                )
            except MissingColumn as missing:
                raise missing.among(map(str, rows[members[0]])) from None
            except BadValues as error:
                raise error.among(members, len(rows)) from None
        return self.as_table([answers[row] for row in range(len(rows))])

    def _listed(self, exclude: Sequence[Sequence[Any]] | None, rows: int) -> list[np.ndarray]:
        if exclude is None:
            return [np.zeros(0, np.int64)] * rows
        if len(exclude) != rows or any(
            isinstance(own, str | bytes) or not isinstance(own, Collection) for own in exclude
        ):
            raise RecmillError(f"exclude must have a list of item ids for each of the {rows:,} rows.")
        return [self.places_of_values(own) for own in exclude]

    def places_of_values(self, ids: Collection[Any]) -> np.ndarray:
        """Of those that the catalogue has."""
        groups = group_into_columns({"exclude": list(ids)}, len(ids), ()) if len(ids) else ()
        found = [own for _, columns in groups for own in self.places_of(Column("exclude", columns["exclude"]).ids())]
        return np.concatenate([np.zeros(0, np.int64), *found])

    def places_of(self, ids: Ragged) -> list[np.ndarray]:
        """Likewise, for each row."""
        places = self.items.index.index_in(ids.values)
        known = ids.holding(places).keep(to_mask(places.is_valid()))
        return np.split(known.values.to_numpy(), known.offsets[1:-1])

    def of_table(
        self, raw: pa.Table, excluded: list[np.ndarray], wish: RecommendOptions, decimal: str | None = None
    ) -> list[Answer]:
        available = with_parent_maps(raw.schema).names
        picked = pick_columns(raw, {name: "" for name in self.wanted(wish) if match_column(name, available)})
        try:
            columns = dict(zip(picked.column_names, picked.columns, strict=True))
            return self.of_columns(columns, excluded, wish, decimal) if len(raw) else []
        except MissingColumn as missing:
            raise missing.among(available) from None

    def of_columns(
        self, columns: Columns, excluded: list[np.ndarray], wish: RecommendOptions, decimal: str | None = None
    ) -> list[Answer]:
        """`excluded` has places for each row."""
        rows, reranker = len(excluded), wish.ranker and Reranker(wish.ranker, self.items, self.record_of_items.decimal)
        own = {name: column for name, column in columns.items() if name in self.inputs.wanted}
        stored = self.inputs.stored(own, rows, {}, self._user_features(wish.keep_seen), decimal)
        if self.seen and not wish.keep_seen:
            keys = stored[f"{self.record_of_items.user}__key"].fill_null(-1).to_numpy()
            brought = self._brought_places(columns, wish.ranker)
            excluded = list(map(np.concatenate, zip(excluded, self.seen.of(keys), *brought, strict=True)))
        count = max(wish.k, wish.candidates) if reranker else wish.k
        found = self.searcher.best(self.user_vectors(stored, rows), count, excluded)
        return reranker.best(columns, [places for places, _ in found], wish.k, decimal) if reranker else found

    def _brought_places(self, columns: Columns, ranker: Scorer | None) -> list[list[np.ndarray]]:
        """For each history that the rows bring, for this model or for its ranker, every row's items."""
        item_column = self.items.rows.column_names[0]
        user_columns = self.features.scoring_inputs(names=[str(self.record_of_items.user)])
        return [
            self.places_of(ids)
            for model in filter(None, [self, ranker])
            for ids in brought_items(model.inputs, columns, item_column, user_columns)
        ]

    def user_vectors(self, stored: FeatureColumns, rows: int) -> Tensor:
        """From their features, as partitions hold them."""
        self.ids.add(side := self.towers.examples("user", stored, self.maps, rows))
        vectors = self.towers.exported(self.computed, "user", side)
        if len(bad := np.flatnonzero(~vectors.isfinite().flatten(1).all(1).cpu().numpy())):
            raise BadValues("the model", "users have no vector", bad, rows, None, "Their numbers are too large for it.")
        return vectors

    def as_table(self, answers: Sequence[Answer]) -> pa.Table:
        places, scores = (
            np.concatenate([np.zeros(0, kind), *(own[n] for own in answers)]) for n, kind in enumerate((int, float))
        )
        lists = Ragged(self.items.ids.take(places), np.array([len(own) for own, _ in answers], np.int64), True)
        return pa.table({"items": lists.to_arrow(), "scores": lists.holding(scores).to_arrow()})


def scorer_of(export: Export, devices: Devices | None = None) -> Scorer:
    return (Recommender if export.record.retrieval else Scorer)(export, devices).for_raw_rows()
