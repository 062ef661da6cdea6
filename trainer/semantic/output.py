"""The table of codes, and the lines of a pipeline file that join it."""

import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from features.columns.names import normalize_column_name
from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.manifest import Versioned
from trainer.config.sections.semantic_ids import SemanticIdsSpec
from trainer.semantic.collisions import buckets
from trainer.semantic.stored import METADATA_KEY, SemanticFit, replace_file

ITEM_PLACEHOLDER = "YOUR_ITEM_COLUMN"


class TableRecord(Versioned):
    """In the table's metadata. It tells a table that may be replaced from any other file."""

    fit: str
    items: int

    @classmethod
    def of(cls, fit: SemanticFit) -> "TableRecord":
        return cls(fit=fit.record.id, items=len(fit.assigned.ids))


def table_at(output: Location, inputs: Iterable[str | None]) -> TableRecord | None:
    """The record of the table that is there already. Raises if none may be written there."""
    if output.exists() and not output.info().is_file:
        raise RecmillError(f"The output {output} is a folder. Name a file, such as {output / 'codes.parquet'}.")
    if not output.name.lower().endswith(".parquet"):
        raise RecmillError(f"The output {output}: codes are written as parquet. Name it so, such as codes.parquet.")
    if "{dt}" in output.path:
        raise RecmillError(f"The output {output}: put the snapshot's date in the place of {{dt}}.")
    for place in map(Location.of, filter(None, inputs)):
        if place.scheme == output.scheme and f"{output.path}/".startswith(f"{place.path}/"):
            raise RecmillError(f"The output {output} would be part of the input {place}. Name another.")
    if not output.exists():
        return None
    try:
        with output.open() as file:
            encoded = (pq.read_schema(file).metadata or {})[METADATA_KEY.encode()]
    except (pa.ArrowInvalid, KeyError):
        raise RecmillError(f"The output {output} exists, and is not a table of codes. Name another.") from None
    return TableRecord.decode(encoded, output)


def require_free_name(id_column: str, column: str, levels: int) -> None:
    ours = [column, *(f"{column}_{suffix}" for suffix in (*range(1, levels + 1), "ordinal", "prefixes"))]
    if normalize_column_name(id_column) in map(normalize_column_name, ours):
        raise RecmillError(f'The ids\' column "{id_column}" has the name of one of codes. Change semantic_ids.column.')


def write_table(fit: SemanticFit, spec: SemanticIdsSpec, output: Location) -> None:
    assigned, name = fit.assigned, spec.column
    levels = [pa.array(np.ascontiguousarray(level)) for level in assigned.codes.T]
    texts, ordinal = [level.cast(pa.string()) for level in levels], pa.array(assigned.ordinals)
    prefixes = [pc.binary_join_element_wise(*texts[: depth + 1], "_") for depth in range(len(texts))]
    whole = pc.binary_join_element_wise(prefixes[-1], ordinal.cast(pa.string()), "_")
    columns = {
        fit.record.id_column: assigned.ids,
        **{f"{name}_{number}": level for number, level in enumerate(levels, 1)},
        f"{name}_ordinal": ordinal,
        name: pc.if_else(assigned.ordinals == 0, prefixes[-1], whole) if spec.collisions == "reassign" else whole,
        f"{name}_prefixes": pc.binary_join_element_wise(*prefixes, "|"),
    }
    content = pa.BufferOutputStream()
    table = pa.table(columns, metadata={METADATA_KEY: TableRecord.of(fit).encode()})
    pq.write_table(table.sort_by([(pc.field(0), "ascending")]), content)
    replace_file(output, content.getvalue())


def joining_lines(fit: SemanticFit, column: str, output: Location, folder: str, event_columns: Iterable[str]) -> str:
    """YAML for a pipeline file that lies in `folder`."""
    codes, own = fit.assigned.codes, fit.record.id_column
    prefixes = sum(int(buckets(codes[:, : depth + 1]).max()) + 1 for depth in range(codes.shape[1]))
    near = str(output) if output.scheme else os.path.relpath(output.path, folder)
    key: Any = own if own in event_columns else {ITEM_PLACEHOLDER: own}
    path, key = (json.dumps(each, ensure_ascii=False) for each in (output.path if near[:2] == ".." else near, key))
    rows = 1 << (2 * prefixes - 1).bit_length()
    return (
        f"source:\n  joins:\n    - {{path: {path}, key: {key}}}\nfeatures:\n"
        f"  {column}_1: {{type: id, num_buckets: {fit.assigned.quantizer.sizes[0]}}}\n"
        f'  {column}_prefixes: {{type: id, separator: "|", zch: {{size: {rows}}}}}\n'
    )
