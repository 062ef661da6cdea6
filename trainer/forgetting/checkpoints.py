"""Removes forgotten ids from checkpoints. Files are replaced in place, as registered versions name the folders."""

import re
import sys
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.store import Store
from features.store.suppression import SuppressionList
from features.zch.layout import EMPTY
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.checkpoint.records import CHECKPOINT_FOLDER, CheckpointRecords
from trainer.checkpoint.tensor_files import map_file_rows, piece_name, read_tensors, replace_tensors
from trainer.embeddings.storage.shards import ROW_MARKS, SPARSE_ROWS

ROW_TENSORS = ("weight", "momentum1", "momentum2")
"""The per-row tensors in a table's file that hold what training has learnt about the row's id."""


def clean_checkpoints(store: Store, suppression: SuppressionList, dry_run: bool = False) -> int:
    """Cleans the checkpoints of every model that trains on the store, and returns how many vectors it found."""
    count = 0
    for folder, record in _folders(store):
        try:
            count += _clean(folder, record, suppression, dry_run)
        except (RecmillError, FileNotFoundError):  # one that is being written, or that training has just removed
            if record and folder.exists():
                raise
    return count


def unfinished_checkpoints(store: Store) -> list[Location]:
    """Returns the checkpoint folders that no record commits, which may still hold forgotten ids.

    A file that is cut short cannot be cleaned, and removing it could spoil the checkpoint of a running job.
    """
    return [folder for folder, record in _folders(store) if not record]


def _folders(store: Store) -> Iterator[tuple[Location, Checkpoint | None]]:
    """Yields every checkpoint folder in the store, with a record that names it if there is one."""
    for model in (store.root / "checkpoints").all_children():
        records = CheckpointRecords(store.root.with_path(model.path))
        committed = {record.folder: record for record in records.read_all()}
        listed = {info.base_name for info in records.root.all_children() if CHECKPOINT_FOLDER.fullmatch(info.base_name)}
        for name in sorted(listed | committed.keys()):
            yield records.root / name, committed.get(name)


def _file_names(folder: Location, record: Checkpoint | None) -> list[str]:
    """Returns the folder's file names without extensions. The record supplies any that the listing omits."""
    names = {info.base_name.removesuffix(".safetensors") for info in folder.all_children()}
    if record:
        for table in record.maps:
            names |= {
                *map_file_rows(record, table),
                *(piece_name(record, table, block) for block in record.pieces[table]),
            }
    return sorted(names)


def _clean(folder: Location, record: Checkpoint | None, suppression: SuppressionList, dry_run: bool) -> int:
    file_names = _file_names(folder, record)
    count = 0
    for (scope, table), keys in suppression.keys.items():
        if scope != "table":
            continue
        rows_by_file = {}
        for name, first_row in _map_files(file_names, table).items():
            map_file = read_tensors(folder, name)
            if "keys" in map_file and len(offsets := np.flatnonzero(np.isin(map_file["keys"].numpy(), keys))):
                rows_by_file[name] = first_row, torch.from_numpy(offsets)
                count += len(offsets)
        if dry_run or not rows_by_file:
            continue
        _clean_pieces(folder, file_names, table, torch.cat([first + rows for first, rows in rows_by_file.values()]))
        # The keys go last, as they are what tells a repeated run which rows to clean.
        for name, (_, rows) in rows_by_file.items():
            map_file = read_tensors(folder, name)
            map_file["keys"][rows] = EMPTY
            for mark in map_file.keys() & ROW_MARKS:
                map_file[mark][rows] = False
            replace_tensors(folder, name, zero_rows(map_file, rows))
    return count


def _map_files(file_names: list[str], table: str) -> dict[str, int]:
    """Returns the files that may hold the table's keys, each with its first row."""
    matches = [match for name in file_names if (match := re.fullmatch(rf"table-{table}|map-{table}\.(\d+)", name))]
    return {match[0]: int(match[1] or 0) for match in matches}


def _clean_pieces(folder: Location, file_names: list[str], table: str, row_indices: Tensor) -> None:
    matches = [match for name in file_names if (match := re.fullmatch(rf"table-{table}\.(\d+)\.(\d+)", name))]
    first_rows = {match[0]: int(match[1]) for match in matches}
    # The pieces of different columns may be cut at different rows, so the next piece does not tell where one ends.
    is_split_by_column = len({match[2] for match in matches}) > 1
    for name, start in first_rows.items():
        stop = min((row for row in first_rows.values() if row > start), default=sys.maxsize)
        if is_split_by_column or ((row_indices >= start) & (row_indices < stop)).any():
            replace_tensors(folder, name, zero_rows(read_tensors(folder, name), row_indices - start))


def zero_rows(piece: dict[str, Tensor], row_indices: Tensor) -> dict[str, Tensor]:
    """Zeroes vectors and optimizer state in place. Indices are relative to the piece, and may lie outside it."""
    for name in piece.keys() & ROW_TENSORS:
        stored_rows = piece[SPARSE_ROWS] if SPARSE_ROWS in piece else torch.arange(len(piece[name]))
        piece[name][torch.isin(stored_rows, row_indices)] = 0
    return piece
