"""A version without the forgotten ids: a copy of its files, so that every other score stays the very same."""

import re
import zlib
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from features.columns.side_table import rows_with_keys
from features.runtime.console import say
from features.store.store import Store
from features.store.suppression import SuppressionList
from features.zch.layout import EMPTY
from trainer.config.pipeline import Pipeline
from trainer.export.state import parquet_bytes
from trainer.forgetting.checkpoints import clean_checkpoints, zeroed
from trainer.serving.stored.export import EXPORT_RECORD_FILE, Export, ExportFiles
from trainer.serving.stored.items import SEEN_ITEMS_FILE
from trainer.tracking.logged_model import pending_model
from trainer.tracking.registry import FORGOTTEN, Registry, Version
from trainer.tracking.run import tracked_run

INHERITED_TAGS = ("checkpoint", "holdout", "holdout_to", "precision", "dense")


def is_clean(version: Version, suppression: SuppressionList) -> bool:
    return int(version.tags.get(FORGOTTEN, 0)) >= suppression.number


def cleaned(pipeline: Pipeline, version: Version) -> Version:
    """That version, if it was made after the last request to forget."""
    store, registry = Store(pipeline.data.store), Registry(pipeline)
    if is_clean(version, suppression := SuppressionList.read(store.root)):
        return version
    clean_checkpoints(store, suppression)  # its job may have written one after the request
    tags = {FORGOTTEN: str(suppression.number), "cleans": str(version.number)}
    tags |= {"original": version.tags.get("original", str(version.number))}
    if made := registry.versions(tags):
        return made[0]
    export, metrics, slices = registry.export(version), registry.metrics(version), registry.slices(version)
    with tracked_run(registry, f"version {version.number} without forgotten ids") as run:
        run.metrics(metrics, 0)
        if slices:
            run.document("slices.json", slices)
        run.outbox.drain()
        with pending_model(run.client, run.experiment_id, str(run.id)) as model:
            model.complete(_copied(export, model.files, suppression, suppression.keys_by_column(pipeline.data)))
        copy = run.register(
            model.id, **tags, **{key: version.tags[key] for key in INHERITED_TAGS if key in version.tags}
        )
    say(f"Registered {run.name} version {copy.number}: version {version.number} without the forgotten ids.")
    return copy


def _copied(
    export: Export, files: ExportFiles, suppression: SuppressionList, columns: Mapping[str, np.ndarray]
) -> Export:
    """With its newest state, and without a stream's deltas."""

    def copy(names: list[str], before: Mapping[str, int]) -> dict[str, int]:
        checksums = {}
        for name in names:
            files.write(name, content := _without(export, name, before, suppression, columns))
            checksums[name] = zlib.crc32(content)
        return checksums

    listed = [
        name for name in export.files.names() if name != EXPORT_RECORD_FILE and not re.match("state-|delta-|_", name)
    ]
    names = sorted({*listed, *export.record.checksums})  # an export of version 1 does not name its files
    record = export.record.model_copy(update={"checksums": copy(names, export.record.checksums)})
    if state := export.newest_state():
        state = state.model_copy(update={"checksums": copy(list(state.checksums), state.checksums)})
        files.write(state.name, state.encode())
    return Export(files, record)


def _without(
    export: Export,
    name: str,
    checksums: Mapping[str, int],
    suppression: SuppressionList,
    columns: Mapping[str, np.ndarray],
) -> bytes:
    features, plain = export.features, re.sub(r"^state-\d+-\w+-", "", name)
    if (own := re.fullmatch(r"table-(\w+)(\.\d+)?\.safetensors", plain)) and own[1] in features.zch_tables():
        piece = safetensors.torch.load(export.read(name, checksums))
        rows = torch.from_numpy(np.flatnonzero(np.isin(piece["keys"].numpy(), suppression.keys_of("table", own[1]))))
        piece["keys"][rows] = EMPTY
        return safetensors.torch.save(zeroed(piece, rows))
    if own := re.fullmatch(r"past-(\w+)\.parquet", plain):
        return parquet_bytes(suppression.redact_state(own[1], features.table_of(own[1]), export.table(name, checksums)))
    if own := re.fullmatch(r"side-(\d+)\.parquet", plain):
        side = export.table(name, checksums)
        return parquet_bytes(side.filter(~rows_with_keys(side, export.record.side_keys[int(own[1])], columns)))
    if plain == SEEN_ITEMS_FILE and (retrieval := export.record.retrieval) and retrieval.user:
        pairs = export.tensors(name)
        kept = ~np.isin(pairs["users"], suppression.keys_of("table", features.table_of(retrieval.user)))
        return safetensors.numpy.save({part: each[kept] for part, each in pairs.items()})
    return export.read(name, checksums)
