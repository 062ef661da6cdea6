"""A model with its tables and optimizers: takes steps, scores rows, and gives or takes up its state."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from trainer.data.batches import Batch
from trainer.embeddings.sharded import ShardedModel
from trainer.embeddings.table import RowMap, Table
from trainer.examples import Examples
from trainer.loop.checkpoint_records import Checkpoint, SavedMap
from trainer.models.base import RankingModel
from trainer.settings import Pipeline

DENSE_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}
SCORING_BATCH = 8192


class Learner:
    def __init__(self, pipeline: Pipeline, model: RankingModel, device: torch.device) -> None:
        self.settings, self.device, self.steps = pipeline.train, device, 0
        self.features = pipeline.data
        self.sharded = ShardedModel(model, self.features, self.settings.sparse_optimizer, device)
        layouts = {name: spec.layout for name, spec in pipeline.data.zch_tables().items()}
        self.tables = {
            name: Table(name, self.sharded.tables[name], self.settings.seed, layouts.get(name))
            for name in self.features.tables
        }
        dense = self.settings.dense_optimizer
        self.optimizer = DENSE_OPTIMIZERS[dense.type](model.parameters(), lr=dense.lr)

    @property
    def maps(self) -> dict[str, RowMap]:
        return {name: table.map for name, table in self.tables.items() if table.map}

    def move_to(self, maps: Mapping[str, RowMap]) -> None:
        for name, new in maps.items():
            self.tables[name].move_to(new)

    def met(self) -> dict[str, np.ndarray]:
        """Which rows have been trained so far, for `step` to tell an id's first event by."""
        return {name: table.updated.copy() for name, table in self.tables.items()}

    def step(self, examples: Examples, labels: np.ndarray, met: Mapping[str, np.ndarray]) -> Tensor:
        """Trains on one batch, and gives the sum of its log losses without waiting for the device."""
        bags = {
            name: self.tables[table].teach(examples.bags[name], met[table])
            for table, names in self.features.tables.items()
            for name in names
        }
        logits, embeddings = self.sharded.module(Batch.of(Examples(bags, examples.dense), self.device))
        loss = binary_cross_entropy_with_logits(logits, torch.tensor(labels, device=self.device), reduction="sum")
        # Dividing by the full size keeps a day's short last batch from weighing as much as a whole one.
        objective = (loss + self.settings.embedding_l2 / 2 * embeddings.square().sum()) / self.settings.batch_size
        self.optimizer.zero_grad()
        objective.backward()
        self.optimizer.step()
        self.steps += 1
        return loss.detach()

    @torch.no_grad()
    def logits(self, examples: Examples) -> np.ndarray:
        self.sharded.module.eval()
        batches = (examples[start : start + SCORING_BATCH] for start in range(0, len(examples), SCORING_BATCH))
        found = [self.sharded.module(Batch.of(batch, self.device))[0].cpu() for batch in batches]
        self.sharded.module.train()
        return torch.cat([torch.empty(0), *found]).numpy()

    def is_finite(self) -> bool:
        tensors = [*self.sharded.dense.parameters(), *(table.tensors["weight"] for table in self.tables.values())]
        return all(bool(tensor.sum().isfinite()) for tensor in tensors)

    def dense_weights(self) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self.sharded.dense.state_dict().items()}

    def state(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The files of a checkpoint."""
        yield "dense", self.dense_weights()
        named = [(name, self.optimizer.state.get(weight, {})) for name, weight in self.sharded.dense.named_parameters()]
        yield (
            "optimizer",
            {f"{name}/{part}": t.cpu() for name, state in named for part, t in state.items() if t is not None},
        )
        for name, table in self.tables.items():
            yield f"table-{name}", table.state()

    def saved_maps(self) -> dict[str, SavedMap]:
        return {name: SavedMap(layout=own.layout, fingerprint=own.fingerprint) for name, own in self.maps.items()}

    def refitted(self, record: Checkpoint) -> list[str]:
        """The tables whose rows mean something else than in a checkpoint. They start afresh."""
        now, tables = self.features.fit_fingerprints(), self.features.tables
        return [
            table for table, names in tables.items() if any(now.get(n) != record.fit_fingerprints.get(n) for n in names)
        ]

    def load(self, record: Checkpoint, read: Callable[[str], dict[str, Tensor]], resized: Mapping[str, RowMap]) -> None:
        """`resized` has a map for each table whose shape is no longer the checkpoint's."""
        self.steps = record.steps
        self.sharded.dense.load_state_dict(read("dense"))
        numbers = {name: number for number, (name, _) in enumerate(self.sharded.dense.named_parameters())}
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in read("optimizer").items():
            name, _, part = key.partition("/")
            state.setdefault(numbers[name], {})[part] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        for name, table in self.tables.items():
            if name in self.refitted(record):
                continue
            saved = record.maps.get(name)
            held = read(f"table-{name}")
            table.load(
                held,
                RowMap(saved.layout, held["keys"].numpy(), saved.fingerprint) if saved else None,
                resized.get(name),
            )
