"""Puts a checkpoint into a learner: all of it, to resume, or what still applies, to fine-tune."""

from collections.abc import Collection, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from features.console import say
from features.errors import RecmillError
from features.locations import Location
from trainer.embeddings.table import Piece, RowMap
from trainer.loop.checkpoint import read_table, read_tensors
from trainer.loop.checkpoint_records import Checkpoint
from trainer.loop.learner import Learner
from trainer.models.base import input_names


def resume(learner: Learner, folder: Location, record: Checkpoint, resized: Mapping[str, RowMap]) -> None:
    """`resized` has a map for each table whose shape is no longer the checkpoint's."""
    learner.model.load_state_dict(read_tensors(folder, "dense"))
    _load_optimizers(learner, record, read_tensors(folder, "optimizer"))
    _load_tables(learner, folder, record, learner.tables.keys() - record.refitted(learner.features), resized, True)


def fine_tune(
    learner: Learner,
    folder: Location,
    record: Checkpoint,
    definition: Mapping[str, Mapping[str, object]],
    resized: Mapping[str, RowMap],
    with_optimizer: bool,
) -> None:
    """A feature that is new or has changed starts afresh, with weights of zero in the layers that read it."""
    features = learner.features
    same = {
        name for name in features.features if record.definition["features"].get(name) == definition["features"][name]
    }
    kept = {name for name in features.stored if features.upstream([name]) <= same}
    kept -= {name for name, own in features.fit_fingerprints().items() if record.fit_fingerprints.get(name) != own}
    if fresh := [name for name in features.stored if name not in kept]:
        say(f"Starting afresh: {', '.join(fresh)}.")
    fields, numbers = input_names(features)
    if not record.inputs and (fresh or record.feature_order != list(features.features)):
        raise RecmillError(
            f"{folder} does not list its inputs. Train that model one day more, and fine-tune from there."
        )
    old = learner.model.input_columns(*(record.inputs or (fields, numbers)))
    new = learner.model.input_columns(
        *([n if n.partition("[")[0] in kept else f"new {n}" for n in own] for own in (fields, numbers))
    )

    def carried(key: str, tensor: Tensor) -> Tensor:
        name = key.partition("/")[0]
        return _by_column(tensor, old[name], new[name]) if name in old and name in new and tensor.dim() else tensor

    weights, shapes = (
        read_tensors(folder, "dense"),
        {name: own.shape for name, own in learner.model.state_dict().items()},
    )
    weights = {name: own for name in weights if (own := carried(name, weights[name])).shape == shapes.get(name)}
    if unlike := [name for name in shapes if name not in weights]:
        say(f"These weights have no like in that model, and start afresh: {', '.join(unlike)}.")
    learner.model.load_state_dict(weights, strict=False)
    if with_optimizer:
        state = read_tensors(folder, "optimizer")
        _load_optimizers(
            learner, record, {k: carried(k, own) for k, own in state.items() if k.partition("/")[0] in weights}
        )
    tables = [table for table, names in features.tables.items() if kept & {*names}]
    _load_tables(learner, folder, record, tables, resized, with_optimizer)
    for table in learner.tables.values():
        table.end_epochs()


def _by_column(tensor: Tensor, old: Sequence[Hashable], new: Sequence[Hashable]) -> Tensor:
    places, result = {label: place for place, label in enumerate(old)}, tensor.new_zeros(*tensor.shape[:-1], len(new))
    targets = [place for place, label in enumerate(new) if label in places]
    if len(old) == tensor.shape[-1]:
        result[..., targets] = tensor[..., [places[new[place]] for place in targets]]
        return result
    return torch.empty(0)


def _load_optimizers(learner: Learner, record: Checkpoint, state: Mapping[str, Tensor]) -> None:
    """A parameter that has gone to another kind of optimizer starts that afresh."""
    learner.steps, learner.loss_scale = record.steps, record.loss_scale or learner.loss_scale
    learner.sharded.set_step(record.steps)
    kinds = learner.optimizers.kinds
    same = {
        name
        for name in kinds
        if record.optimizers.get(name, record.definition["train"]["dense_optimizer"]) == kinds[name]
    }
    learner.optimizers.load({key: own for key, own in state.items() if key.partition("/")[0] in same})


def _load_tables(
    learner: Learner,
    folder: Location,
    record: Checkpoint,
    names: Collection[str],
    resized: Mapping[str, RowMap],
    with_state: bool,
) -> None:
    def only_weights(piece: Piece) -> Piece:
        return piece[0], lambda: {"weight": piece[1]()["weight"]}

    with learner.sharded.opened():
        for name, table in learner.tables.items():
            if name not in names:
                continue
            head, pieces = read_table(folder, record, name)
            if (width := max(block.column + block.columns for block, _ in pieces)) != table.whole.columns:
                raise RecmillError(
                    f"{folder} has vectors of {width} numbers, and this model's have {table.whole.columns}. "
                    "Keep its model.type and model.embedding_dim."
                )
            saved = record.maps.get(name)
            table.load(
                pieces if with_state else map(only_weights, pieces),
                RowMap(saved.layout, head["keys"].numpy(), saved.fingerprint) if saved else None,
                {part: head[part].numpy() for part in ("updated", "known", "met") if part in head},
                resized.get(name),
            )
