"""Puts retrieved items in the order of a ranking model's scores."""

from collections.abc import Sequence

import numpy as np

from features.columns.ragged import as_array, lengths_to_offsets
from features.runtime.errors import BadValues, RecmillError
from trainer.batch.feature_batch import FeatureBatch
from trainer.serving.inputs import Columns, MissingColumn
from trainer.serving.items import Items
from trainer.serving.scorer import Scorer

PAIRS_AT_A_TIME = 2**16


class Reranker:
    """`decimal` is the mark in the items' own columns."""

    def __init__(self, ranker: Scorer, items: Items, decimal: str | None) -> None:
        if not isinstance(ranker, Scorer):
            raise RecmillError("ranker must be a model from recmill.load_model.")
        self.ranker, self.items, features, names = ranker, items, ranker.features, items.rows.column_names
        self.decimal = decimal if len(names) > 1 else None
        if ranker.tasks.main.loss.kind == "classes":
            raise RecmillError(f"The ranker predicts {ranker.tasks.main.subject}, which gives items no order.")
        if names[0] not in ranker.inputs.wanted:
            raise RecmillError(f"The ranker reads no column {names[0]}, so it cannot tell these items apart.")
        # If a user's row has such columns, as an event has, they are of another item.
        self._of_items = set(names)
        for side in ranker.inputs.sides:
            self._of_items |= {*side.columns} if self._of_items & {*side.key} else set()
        by_item = [name for name in features.point_in_time if self._of_items & {*features.scoring_inputs(names=[name])}]
        if unknowable := [name for name in by_item if name in ranker.inputs.per_event]:
            raise RecmillError(
                f"The ranker's {', '.join(unknowable)} cannot be had for retrieved items: with `refresh: event`, a "
                "request would have to bring each item's value. Train the ranker with `refresh: daily` there, or "
                "retrieve without it and send it the candidates yourself."
            )
        self._of_items |= {ranker.inputs.past_columns[name] for name in by_item}

    def best(
        self, users: Columns, candidates: Sequence[np.ndarray], k: int, decimal: str | None
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Items that the ranker cannot part stay in the order given."""
        lengths, places = np.array(list(map(len, candidates))), np.concatenate(candidates)
        owners, scores = np.repeat(np.arange(len(lengths)), lengths), np.empty(len(places))
        for own in (slice(start, start + PAIRS_AT_A_TIME) for start in range(0, len(places), PAIRS_AT_A_TIME)):
            try:
                scores[own] = self._scores(users, owners[own], places[own], decimal or self.decimal)
            except MissingColumn as missing:
                raise MissingColumn(missing.name, f"the ranker's {missing.user}", missing.fix) from None
            except BadValues as error:
                rows = np.unique(owners[own][error.rows])
                raise BadValues(error.subject, error.problem, rows, len(lengths), error.example, error.fix) from None
        order = np.lexsort((-scores, owners))
        return [(places[own[:k]], scores[own[:k]]) for own in np.split(order, lengths_to_offsets(lengths)[1:-1])]

    def _scores(self, users: Columns, owners: np.ndarray, places: np.ndarray, decimal: str | None) -> np.ndarray:
        ranker, items = self.ranker, self.items.rows
        columns = {
            name: as_array(items[name].take(places) if name in items.column_names else users[name].take(owners))
            for name in ranker.inputs.wanted
            if name in items.column_names or (name in users and name not in self._of_items)
        }
        stored = ranker.inputs.stored(columns, len(places), {}, decimal=decimal)
        outputs = ranker.outputs(FeatureBatch.from_columns(stored, ranker.features, ranker.maps, len(places)))
        return ranker.tasks.scores(outputs)[ranker.tasks.main.name]
