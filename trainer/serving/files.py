"""Answers a file of raw rows, with scores or with recommendations, in a parquet file."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from rich.progress import Progress

from features.columns.column import Column
from features.config.source import FileLayout
from features.io.chunk import FileChunk
from features.io.file_listing import list_files
from features.io.formats.registry import format_by_suffix
from features.io.json_values import cast_to_common_types, collect_column_types
from features.io.locations import Location
from features.io.reader import FileReader, pick_columns
from features.io.splits import InputFile, split_files
from features.io.user_tables import with_scores
from features.runtime.console import plural, progress_bar, say, warn
from features.runtime.errors import RecmillError
from trainer.serving.recommender import Recommender, RecommendOptions
from trainer.serving.scorer import Scorer
from trainer.serving.spellings import require_spelt_as_trained


def score_files(scorer: Scorer, source: str, target: str, layout: FileLayout) -> dict[str, Any]:
    def scores(rows: pa.Table, decimal: str | None) -> pa.Table:
        return scorer.score_columns(scorer.examples(rows, decimal))

    return _with_columns(scorer, scores, scorer.inputs.needs(), source, target, layout, "Scored")


def recommend_files(
    model: Recommender,
    source: str,
    target: str,
    layout: FileLayout,
    wish: RecommendOptions,
    exclude: str | None,
    separator: str,
) -> dict[str, Any]:
    """`exclude` is a column of item ids."""
    given = known = 0

    def lists(rows: pa.Table, decimal: str | None) -> pa.Table:
        nonlocal given, known
        excluded = [np.zeros(0, np.int64)] * len(rows)
        if exclude and len(rows):
            ids = Column.of(pick_columns(rows, {exclude: "--exclude"}), exclude).ids(separator)
            excluded = model.places_of(ids)
            given, known = given + len(ids.values), known + sum(map(len, excluded))
        return model.as_table(model.of_table(rows, excluded, wish, decimal))

    needs = [*model.user_needs(), *filter(None, [exclude])]
    result = _with_columns(model, lists, needs, source, target, layout, "Recommended items for")
    if known < given:
        warn(
            f"{given - known:,} of the {given:,} ids in column {exclude} are not in the catalogue, and exclude "
            "nothing. If they should be, check their spelling and --separator."
        )
    return result


def _with_columns(
    scorer: Scorer,
    compute: Callable[[pa.Table, str | None], pa.Table],
    needs: list[str],
    source: str,
    target: str,
    layout: FileLayout,
    done: str,
) -> dict[str, Any]:
    """One output row for each input row, in order. The output appears only when it is whole.

    `layout` is that of the pipeline's events. The input may share it, or be any file with a header.
    """
    files, output = list_files(source, "--input"), Location.of(target)
    if any(file.location.path == output.path for file in files):
        raise RecmillError(f"--output {output} is one of the input's files. Name another.")
    if output.exists() and not output.info().is_file:
        raise RecmillError(f"--output {output} is a folder. Name a file, such as {output / 'scores.parquet'}.")
    suggested_format = format_by_suffix(output.name.lower())
    if suggested_format and suggested_format.is_text:
        raise RecmillError(f"--output {output}: scores are written as parquet. Name it so, such as scores.parquet.")

    if scorer.warning:
        warn(scorer.warning)
    draft = output.parent / f".{output.name}.{uuid.uuid4().hex[:8]}"
    rows = 0
    try:
        output.parent.make_folder()
        with ExitStack() as stack:
            writer, bar = None, stack.enter_context(progress_bar())
            for chunk, decimal in _chunks(files, layout, needs, bar):
                with chunk.blame():
                    require_spelt_as_trained(scorer, chunk.table)
                    scored = with_scores(chunk.table, compute(chunk.table, decimal))
                    writer = writer or stack.enter_context(
                        pq.ParquetWriter(stack.enter_context(draft.create()), scored.schema)
                    )
                    writer.write_table(_like(scored, writer.schema))
                rows += len(scored)
                bar.update(bar.task_ids[-1], description=f"Scoring: {plural(rows, 'row')}")
        if not rows:
            raise RecmillError(f"--input {source} has no rows.")
        draft.filesystem.move(draft.path, output.path)
    except OSError as error:
        raise RecmillError(f"Cannot write {output}: {error}") from None
    finally:
        draft.remove()

    shares = scorer.ids.shares()
    new = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    say(f"{done} {plural(rows, 'row')} into {output}." + (f" Ids unknown to the model: {new}." if new else ""))
    return {"rows": rows, "output": str(output), "unknown": shares}


def _chunks(
    files: list[InputFile], layout: FileLayout, needed: list[str], bar: Progress
) -> Iterator[tuple[FileChunk, str | None]]:
    """Each with its decimal mark."""

    def read(chosen: list[InputFile], description: str) -> Iterator[tuple[FileReader, FileChunk]]:
        task = bar.add_task(description, total=sum(file.size for file in chosen), visible=bool(chosen))
        for reader in map(opened, chosen):
            for split in split_files([reader.file]):
                yield from ((reader, chunk) for chunk in reader.read_raw(split, None))
                bar.advance(task, split.stop - split.start)

    def opened(file: InputFile) -> FileReader:
        return FileReader(file, layout, needed, strict=False)

    # Without a fixed schema, as in JSON, the columns' types are known only at the end, so such files are read twice.
    schemaless_files = [file for file in files if not opened(file).input_format.has_fixed_schema]
    column_types = collect_column_types(chunk.table for _, chunk in read(schemaless_files, "Finding columns"))
    for reader, chunk in read(files, "Scoring"):
        if not reader.input_format.has_fixed_schema:
            chunk = replace(chunk, table=cast_to_common_types(chunk.table, column_types))
        yield chunk, reader.decimal


def _like(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    if set(table.column_names) == set(schema.names) and (ordered := table.select(schema.names)).schema == schema:
        return ordered
    raise RecmillError("its columns or their types differ from those of the first file. Score it on its own.")
