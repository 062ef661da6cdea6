"""Stored columns that training uses beside the features: for weights, groups, slices and splits."""

import numpy as np
import pyarrow as pa

from features.columns.column import Column
from features.columns.hashing import NO_KEY, hash_ids
from features.config.pipeline import DataPipeline
from features.runtime.errors import RecmillError, did_you_mean

NO_GROUP = NO_KEY


def stored_column(data: DataPipeline, name: str, setting: str, kind: str) -> str:
    """The column that a setting means. `kind` is what it is wanted as: a "number", an "id" or a "slice"."""
    if name in data.labels or name in data.source.keep:
        return name
    if (feature := data.stored.get(name)) is None:
        hint = did_you_mean(name, [*data.labels, *data.stored, *data.source.keep], "names")
        raise RecmillError(f'{setting}: "{name}" is no label, feature or column of source.keep. {hint}')
    fits, wanted = {
        "number": (feature.width == 1, "one number"),
        # Ids that share a hashed row, or a vocabulary's unknown one, would count as one.
        "id": (feature.zch or feature.id_count, "an exact id, as zch and num_buckets do"),
        "slice": (feature.table_rows and not feature.zch, "a few readable ids, as a vocabulary or boundaries do"),
    }[kind]
    if not fits or feature.is_sequence:
        raise RecmillError(
            f"{setting}: feature {name} does not give {wanted}. Put its column in source.keep, and name that."
        )
    return feature.column(name)


def group_keys(table: pa.Table, column: str) -> np.ndarray:
    """The same for the same id, whatever its type on each day."""
    if column.endswith("__key") and table[column].type == pa.int64():
        return table[column].fill_null(NO_GROUP).to_numpy()
    return hash_ids(Column.of(table, column).id())


def numbers(table: pa.Table, column: str) -> np.ndarray:
    """NaN where there is none."""
    return Column.of(table, column).number().to_numpy(zero_copy_only=False)


def sample_weights(
    table: pa.Table, column: str | None, setting: str = "train.sample_weight", counted: np.ndarray | None = None
) -> np.ndarray:
    """Only the rows that are `counted` need one."""
    weights = numbers(table, column).astype(np.float32) if column else np.ones(len(table), np.float32)
    weights = weights if counted is None else np.where(counted, weights, 0)
    if (bad := ~(weights >= 0)).any():
        raise RecmillError(f"{setting}: {column} holds {weights[bad][0]:g}. Every row needs 0 or more.")
    return weights
