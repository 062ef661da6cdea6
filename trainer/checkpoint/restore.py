"""Puts a checkpoint into a learner: all of it, to resume, or what still applies, to fine-tune."""

from collections.abc import Collection, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from features.config.spec_diff import without_format_hints
from features.io.locations import Location
from features.runtime.console import say
from features.runtime.errors import RecmillError
from trainer.checkpoint.records import Checkpoint
from trainer.checkpoint.tensor_files import read_tensors
from trainer.checkpoint.writer import read_table
from trainer.embeddings.shards import MARKS, ROWS, Piece
from trainer.embeddings.table import RowMap
from trainer.loop.train_step import TrainStep
from trainer.models.inputs import source_feature

ARRANGING_KEYS = ("groups", "encoder", "sequences", "number_embeddings")


def resume(learner: TrainStep, folder: Location, record: Checkpoint, resized: Mapping[str, RowMap]) -> None:
    """`resized` has a map for each table whose shape is no longer the checkpoint's."""
    in_use, names = bool(learner.steps), learner.tables.keys() - record.refitted(learner.features)
    learner.model.load_state_dict(read_tensors(folder, "dense"))
    state = read_tensors(folder, "optimizer")
    parameters = dict(learner.model.named_parameters())
    for key in state:
        if key.partition("/")[0] not in parameters and not key.startswith(("task weights/", "base rates/")):
            raise RecmillError(f'{folder} has the optimizer state "{key}", which matches nothing in this model.')
    _load_optimizers(learner, record, state)
    learner.task_weights.load(state)
    learner.base_rates.load(state)
    _load_tables(learner, folder, record, names, resized, True, in_use)


def fine_tune(
    learner: TrainStep,
    folder: Location,
    record: Checkpoint,
    definition: Mapping[str, Mapping[str, object]],
    resized: Mapping[str, RowMap],
    with_optimizer: bool,
) -> None:
    """A feature that is new or has changed starts afresh, with weights of zero in the layers that read it."""
    features = learner.features
    trained, wanted = without_format_hints(record.definition["features"]), without_format_hints(definition["features"])
    same = {name for name in features.features if trained.get(name) == wanted[name]}
    kept = {name for name in features.model_features if features.with_dependencies([name]) <= same}
    kept -= {name for name, own in features.fit_fingerprints().items() if record.fit_fingerprints.get(name) != own}
    if fresh := [name for name in features.model_features if name not in kept]:
        say(f"Starting afresh: {', '.join(fresh)}.")
    fields, numbers = learner.model.front.fields, learner.model.front.numbers
    if not record.inputs and (fresh or record.feature_order != list(features.features)):
        raise RecmillError(
            f"{folder} does not list its inputs. Train that model one day more, and fine-tune from there."
        )
    before = list(map(list, record.inputs or (fields, numbers)))
    now = [[name if source_feature(name) in kept else f"new {name}" for name in own] for own in (fields, numbers)]
    old, new = learner.model.input_columns(*before), learner.model.input_columns(*now)
    theirs, ours = record.definition["model"], definition["model"]
    moved = before != now or any(theirs.get(key) != ours.get(key) for key in ARRANGING_KEYS)
    moved |= bool(features.timelines) and (bool(fresh) or record.feature_order != list(features.features))
    moved |= "selection" in ours and record.feature_order != list(features.features)

    def applies(name: str) -> bool:
        """A weight of the same shape may yet read other inputs than it did, unless the model can tell its columns."""
        return not moved or (bool(new) and "groups" not in theirs and not name.startswith("front."))

    def carried(key: str, tensor: Tensor) -> Tensor:
        name = key.partition("/")[0]
        return _by_column(tensor, old[name], new[name]) if name in old and name in new and tensor.dim() else tensor

    weights, shapes = (
        read_tensors(folder, "dense"),
        {name: own.shape for name, own in learner.model.state_dict().items()},
    )
    weights = {k: own for k in filter(applies, weights) if (own := carried(k, weights[k])).shape == shapes.get(k)}
    if not weights:
        say("None of that model's dense weights applies to these inputs, so only its tables are kept.")
    elif unlike := [name for name in shapes if name not in weights]:
        say(f"These weights have no like in that model, and start afresh: {', '.join(unlike)}.")
    learner.model.load_state_dict(weights, strict=False)
    learner.base_rates.keep(weights)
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


def _load_optimizers(learner: TrainStep, record: Checkpoint, state: Mapping[str, Tensor]) -> None:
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
    learner: TrainStep,
    folder: Location,
    record: Checkpoint,
    names: Collection[str],
    resized: Mapping[str, RowMap],
    with_state: bool,
    in_use: bool = False,
) -> None:
    def only_weights(piece: Piece) -> Piece:
        return piece[0], lambda: {name: own for name, own in piece[1]().items() if name in ("weight", ROWS)}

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
            for shard in table.shards if record.sparse and in_use else ():
                shard.start(table.noise)  # the rows that it lacks have been trained since
            table.load(
                pieces if with_state else list(map(only_weights, pieces)),
                RowMap(saved.layout, head["keys"].numpy(), saved.fingerprint) if saved else None,
                {part: head[part].numpy() for part in MARKS if part in head},
                resized.get(name),
            )
