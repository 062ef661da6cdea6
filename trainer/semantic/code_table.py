"""Writes the parquet table of the items' codes, and the lines of a pipeline file that join it to the events."""

import json
import os
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from features.columns.names import normalize_column_name
from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.versioned import Versioned
from trainer.config.sections.semantic_ids import SemanticIdsSpec
from trainer.semantic.collisions import bucket_ids
from trainer.semantic.fit_file import METADATA_KEY, SemanticFit, replace_file

ITEM_PLACEHOLDER = "YOUR_ITEM_COLUMN"


class CodeTableRecord(Versioned):
    """The table's metadata: its fit's id and its row count. A file without this record is never overwritten."""

    fit: str
    items: int

    @classmethod
    def of(cls, fit: SemanticFit) -> "CodeTableRecord":
        """The record of the table that `fit` gives."""
        return cls(fit=fit.record.id, items=len(fit.assignment.ids))


def check_output(output: Location, input_paths: Iterable[str | None]) -> CodeTableRecord | None:
    """Raises if no table may be written at `output`. Returns the record of the existing table, if there is one."""
    if output.exists() and not output.info().is_file:
        raise RecmillError(f"The output {output} is a folder. Name a file, such as {output / 'codes.parquet'}.")
    if not output.name.lower().endswith(".parquet"):
        raise RecmillError(f"The output {output}: codes are written as parquet. Give it a name such as codes.parquet.")
    if "{dt}" in output.path:
        raise RecmillError(f"The output {output}: replace {{dt}} with the snapshot's date.")
    for input_location in map(Location.of, filter(None, input_paths)):
        if input_location.scheme == output.scheme and f"{output.path}/".startswith(f"{input_location.path}/"):
            raise RecmillError(f"The output {output} would be part of the input {input_location}. Name another.")
    if not output.exists():
        return None
    try:
        with output.open() as file:
            encoded = (pq.read_schema(file).metadata or {})[METADATA_KEY.encode()]
    except (pa.ArrowInvalid, KeyError):
        raise RecmillError(f"The output {output} exists, and is not a table of codes. Name another.") from None
    return CodeTableRecord.decode(encoded, output)


def require_no_column_clash(id_column: str, column: str, level_count: int) -> None:
    """Raises if the id column has the same name as one of the table's code columns."""
    code_columns = [column, *(f"{column}_{suffix}" for suffix in (*range(1, level_count + 1), "ordinal", "prefixes"))]
    if normalize_column_name(id_column) in map(normalize_column_name, code_columns):
        raise RecmillError(
            f'The id column "{id_column}" has the same name as a column of codes. Change semantic_ids.column.'
        )


def write_code_table(fit: SemanticFit, spec: SemanticIdsSpec, output: Location) -> None:
    """Replaces `output` atomically with a row for each item, sorted by id.

    docs/reference/semantic-id-files.md lists the columns.
    """
    assignment = fit.assignment
    levels = [pa.array(np.ascontiguousarray(level)) for level in assignment.codes.T]
    texts = [level.cast(pa.string()) for level in levels]
    prefixes = [pc.binary_join_element_wise(*texts[: depth + 1], "_") for depth in range(len(texts))]
    ordinals = pa.array(assignment.ordinals)
    semantic_ids = pc.binary_join_element_wise(prefixes[-1], ordinals.cast(pa.string()), "_")
    if spec.collisions == "reassign":
        semantic_ids = pc.if_else(assignment.ordinals == 0, prefixes[-1], semantic_ids)
    columns = {
        fit.record.id_column: assignment.ids,
        **{f"{spec.column}_{number}": level for number, level in enumerate(levels, 1)},
        f"{spec.column}_ordinal": ordinals,
        spec.column: semantic_ids,
        f"{spec.column}_prefixes": pc.binary_join_element_wise(*prefixes, "|"),
    }
    content = pa.BufferOutputStream()
    table = pa.table(columns, metadata={METADATA_KEY: CodeTableRecord.of(fit).encode()})
    pq.write_table(table.sort_by([(pc.field(0), "ascending")]), content)
    replace_file(output, content.getvalue())


def join_yaml(fit: SemanticFit, column: str, output: Location, folder: str, event_columns: Iterable[str]) -> str:
    """The lines that join the table and make features of its codes, for a pipeline file in `folder`."""
    path = str(output) if output.scheme else os.path.relpath(output.path, folder)
    if path.startswith(".."):
        path = output.path
    id_column = fit.record.id_column
    key = id_column if id_column in event_columns else {ITEM_PLACEHOLDER: id_column}
    quoted_path, quoted_key = (json.dumps(value, ensure_ascii=False) for value in (path, key))
    codes = fit.assignment.codes
    prefix_count = sum(int(bucket_ids(codes[:, : depth + 1]).max()) + 1 for depth in range(codes.shape[1]))
    zch_size = 1 << (2 * prefix_count - 1).bit_length()  # the smallest power of two >= 2 * prefix_count
    return (
        f"source:\n  joins:\n    - {{path: {quoted_path}, key: {quoted_key}}}\nfeatures:\n"
        f"  {column}_1: {{type: id, num_buckets: {fit.assignment.quantizer.sizes[0]}}}\n"
        f'  {column}_prefixes: {{type: id, separator: "|", zch: {{size: {zch_size}}}}}\n'
    )
