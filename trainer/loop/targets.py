"""What a batch's rows are to teach each task, and the losses that follow."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.config.stored_columns import NO_GROUP, group_keys, sample_weights
from trainer.config.tasks import Tasks
from trainer.metrics.losses import task_loss


def target_columns(tasks: Tasks, weight: str | None) -> list[str]:
    own = (column for task in tasks for column in (task.sample_weight, task.loss.session))
    return [*tasks.columns, *filter(None, [weight, *own])]


@dataclass(frozen=True)
class Targets:
    """A model's `Objective`."""

    tasks: Tasks
    labels: Tensor
    """[tasks, rows]"""
    weights: Tensor
    """[tasks, rows]. It is 0 where a row does not count for a task."""
    row_weights: Tensor
    """For the penalties. It is 0 where a row counts for no task."""
    sessions: dict[str, Tensor]
    shift: float

    @classmethod
    def of(
        cls, rows: pa.Table, tasks: Tasks, weight: str | None, rate: float, upload: Callable[[np.ndarray], Tensor]
    ) -> "Targets":
        """`rate` is the share of the main label's negatives that was kept."""
        labels, of_rows = np.stack([task.labels(rows) for task in tasks]), sample_weights(rows, weight)
        # Thinning raises the odds by a known factor, which plain cross-entropy can take off the logits. Any other loss
        # or task needs each negative that is left to stand for those that went.
        shifts = rate < 1 and len(tasks) == 1 and not tasks.main.loss.definition()
        if rate < 1 and not shifts:
            of_rows = np.where(rows[tasks.main.label].to_numpy() == 0, of_rows / np.float32(rate), of_rows)
        counted = ~np.isnan(labels)
        weights = of_rows * counted
        for number, task in enumerate(tasks):
            if task.sample_weight:
                setting = f"model.tasks.{task.name}.sample_weight"
                weights[number] *= sample_weights(rows, task.sample_weight, setting, counted[number])
        return cls(
            tasks,
            upload(np.where(counted, labels, 0)),
            upload(weights),
            upload(of_rows * counted.any(0)),
            {task.name: upload(_sessions(rows, task.loss.session)) for task in tasks if task.loss.session},
            -math.log(rate) * shifts,
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [self.labels, self.weights, self.row_weights, *self.sessions.values()]

    def __len__(self) -> int:
        return len(self.row_weights)

    def __getitem__(self, rows: slice) -> "Targets":
        if rows.stop - rows.start == len(self):
            return self
        sessions = {name: own[rows].unique(return_inverse=True)[1] for name, own in self.sessions.items()}
        labels, weights = self.labels[:, rows], self.weights[:, rows]
        return Targets(self.tasks, labels, weights, self.row_weights[rows], sessions, self.shift)

    def losses(self, outputs: Tensor) -> Tensor:
        parts = self._by_task(outputs.float() + self.shift if self.shift else outputs.float())
        with torch.autocast(outputs.device.type, enabled=False):
            return torch.stack(
                [
                    task_loss(task.loss, own, self.labels[n], self.weights[n], self.sessions.get(task.name))
                    for n, (task, own) in enumerate(zip(self.tasks, parts, strict=True))
                ]
            )

    def distances(self, outputs: Tensor, others: Tensor) -> Tensor:
        squares = self._by_task((outputs.float() - others.float()).square())
        return (torch.stack([own.sum(1) for own in squares]) * self.weights).sum(1)

    def _by_task(self, outputs: Tensor) -> tuple[Tensor, ...]:
        return outputs.split(list(self.tasks.outputs.values()), 1) if len(self.tasks) > 1 else (outputs,)


def _sessions(rows: pa.Table, column: str) -> np.ndarray:
    """Numbered from 0. A row without one is alone."""
    keys = group_keys(rows, column)
    return np.unique(np.where(keys == NO_GROUP, -1 - np.arange(len(keys)), keys), return_inverse=True)[1]
