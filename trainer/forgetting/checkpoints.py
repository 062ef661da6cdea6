"""Takes forgotten ids out of checkpoints, where they lie. Versions name their folders, so those stay the same."""

import re
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.store import Store
from features.store.suppression import SuppressionList
from features.zch.layout import EMPTY
from trainer.checkpoint.records import CHECKPOINT_FOLDER, Checkpoint, CheckpointRecords, piece_name
from trainer.checkpoint.tensor_files import encode_tensors, read_tensors
from trainer.embeddings.shards import MARKS, ROWS

VALUES = ("weight", "momentum1", "momentum2")


def clean_checkpoints(store: Store, suppression: SuppressionList, dry_run: bool = False) -> int:
    """Of every model that trains on the store. Gives how many vectors there were."""
    count = 0
    for folder, record in _folders(store):
        try:
            count += _clean(folder, record, suppression, dry_run)
        except (RecmillError, FileNotFoundError):  # one that is being written, or that training has just removed
            if record and folder.exists():
                raise
    return count


def unfinished_checkpoints(store: Store) -> list[Location]:
    """A file that is cut short cannot be cleaned, and to remove it would spoil the checkpoint of a job that lives."""
    return [folder for folder, record in _folders(store) if not record]


def _folders(store: Store) -> Iterator[tuple[Location, Checkpoint | None]]:
    """Each with a record that names it, if there is one."""
    for model in (store.root / "checkpoints").all_children():
        records = CheckpointRecords(store.root.at(model.path))
        committed = {record.folder: record for record in records.all()}
        listed = {info.base_name for info in records.root.all_children() if CHECKPOINT_FOLDER.fullmatch(info.base_name)}
        for name in sorted(listed | committed.keys()):
            yield records.root / name, committed.get(name)


def _file_names(folder: Location, record: Checkpoint | None) -> list[str]:
    """Without their extension. The record tells of any that a listing leaves out."""
    names = {info.base_name.removesuffix(".safetensors") for info in folder.all_children()}
    if record:
        for table in record.maps:
            blocks = record.pieces.get(table, [])
            names |= {f"table-{table}", *(piece_name(table, block) for block in blocks if len(blocks) > 1)}
    return sorted(names)


def _clean(folder: Location, record: Checkpoint | None, suppression: SuppressionList, dry_run: bool) -> int:
    names, count = _file_names(folder, record), 0
    for (scope, table), keys in suppression.keys.items():
        if (
            scope != "table"
            or (own := f"table-{table}") not in names
            or "keys" not in (head := read_tensors(folder, own))
        ):
            continue
        rows = torch.from_numpy(np.flatnonzero(np.isin(head["keys"].numpy(), keys)))
        count += len(rows)
        if dry_run or not len(rows):
            continue
        # The map goes last, as it is what tells a repeated run which rows these are.
        firsts = {name: int(match[1]) for name in names if (match := re.fullmatch(rf"{own}\.(\d+)\.\d+", name))}
        for name, first in firsts.items():
            stop = min((other for other in firsts.values() if other > first), default=len(head["keys"]))
            if ((rows >= first) & (rows < stop)).any() or len({n.rpartition(".")[2] for n in firsts}) > 1:
                _replace(folder, name, zeroed(read_tensors(folder, name), rows - first))
        head["keys"][rows] = EMPTY
        for mark in head.keys() & MARKS:
            head[mark][rows] = False
        _replace(folder, own, zeroed(head, rows))
    return count


def zeroed(piece: dict[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
    """`rows` count from the piece's first, and may lie outside it."""
    for name in piece.keys() & VALUES:
        piece[name][torch.isin(piece[ROWS] if ROWS in piece else torch.arange(len(piece[name])), rows)] = 0
    return piece


def _replace(folder: Location, name: str, tensors: dict[str, Tensor]) -> None:
    (folder / f"{name}.safetensors").replace(encode_tensors(tensors))
