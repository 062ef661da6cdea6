"""Finds the items in the histories that requests supply. These are newer than the seen items that an export holds."""

from collections.abc import Collection, Iterator

import numpy as np

from features.columns.column import Column, blame_parent_rows
from features.columns.ragged import Ragged
from features.columns.values import to_plain_array
from features.operators.base import SequenceSpec
from features.operators.point_in_time.history import HistoryFeature
from trainer.serving.inputs.featurizer import RawColumns
from trainer.serving.inputs.schema import InputSchema


def history_items(
    schema: InputSchema, columns: RawColumns, item_column: str, user_columns: Collection[str]
) -> Iterator[Ragged]:
    """Yields the rows' item ids, once for each item history that `columns` has.

    An item history is a history or timeline of items that is keyed by user, or a `sequence` of ids that shares the
    items' table. All steps count, including the steps past the `length` that the model reads.
    """
    features = schema.features
    item_features = {
        name for name, feature in features.features.items() if feature.type == "id" and feature.input == [item_column]
    }
    item_tables = set(map(features.table_of, item_features))
    for name, feature in features.features.items():
        if isinstance(feature, HistoryFeature) and feature.input:
            holds_items = feature.input == [item_column] or features.resolve_input(name) in item_features
            is_keyed_by_user = features.scoring_inputs(names=[name]).keys() >= set(user_columns)
            column = schema.value_columns[name] if holds_items and is_keyed_by_user else None
        elif feature.type == "id" and feature.sequence and features.table_of(name) in item_tables:
            column = feature.input[0]
        else:
            continue
        if column is not None and column in columns:
            steps = (feature.sequence or SequenceSpec()).steps(Column(column, to_plain_array(columns[column])))
            with blame_parent_rows(steps.row_indices, len(steps)):
                ids = feature.compute([Column(column, steps.values)]).ids(feature.separator)
            yield Ragged(ids.values, np.diff(ids.offsets[steps.offsets]), True)
