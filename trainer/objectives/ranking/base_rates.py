"""Starts the bias of each of a new model's outputs at its label's base rate.

An optimizer moves a bias by about its learning rate a step, so a rare label's would take thousands of steps to get
there. The rate is a running estimate over the first training batches, and each change in it is added to the bias. It
therefore does not depend on where a job ends, and a task whose labels come days later is started when they do.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.config.tasks import Task, Tasks
from trainer.models.output_biases import OutputBias
from trainer.objectives.ranking.targets import Targets

STATE_KEY = "base rates/{}"
ENOUGH_ROWS = 1000
"""An estimate is final once every class has had this many rows, or a numeric label this many that are not 0."""


@dataclass
class LabelTally:
    """The running totals of one task's labels, with a column for each class, or one for a numeric label."""

    task: Task
    totals: np.ndarray
    """[3, classes]: the rows whose value is not 0, the weighted sum of the values, and the sum of the weights."""

    @classmethod
    def empty(cls, task: Task) -> "LabelTally":
        """Returns the totals of no rows."""
        return cls(task, np.zeros((3, 1 if task.loss.kind == "number" else task.loss.classes)))

    @property
    def is_final(self) -> bool:
        """Whether there have been enough rows to stop estimating."""
        return bool(self.totals[0].min() >= ENOUGH_ROWS)

    def add(self, labels: np.ndarray, weights: np.ndarray) -> None:
        """Takes in a batch's labels and weights, both [rows]."""
        labels, weights = labels[weights > 0].astype(np.float64), weights[weights > 0].astype(np.float64)
        if self.task.loss.kind == "number":
            self.totals[0] += np.count_nonzero(labels)
            self.totals[1] += (labels * weights).sum()
        else:
            self.totals[0] += np.bincount(labels.astype(int), minlength=self.task.loss.classes)
            self.totals[1] += np.bincount(labels.astype(int), weights, self.task.loss.classes)
        self.totals[2] += weights.sum()

    def outputs(self) -> np.ndarray:
        """Returns the outputs of a model that predicts the mean label for every row, or zeros at first."""
        rows, sums, weight = self.totals
        if not weight.any():
            return np.zeros(self.task.loss.outputs)
        if self.task.loss.kind == "number":
            return np.asarray(sums / weight)
        # Half a row for each class keeps one that has not occurred yet from having a chance of 0.
        logs = np.log(sums / weight * rows.sum() + 0.5)
        return np.diff(logs) if self.task.loss.outputs == 1 else np.asarray(logs - logs.mean())


class BaseRates:
    """Estimates the base rates. Every rank sees the same global batches, and so makes the same changes."""

    def __init__(self, tasks: Tasks, weight_column: str | None, biases: list[OutputBias]) -> None:
        self.tasks, self.weight_column, self.biases = tasks, weight_column, biases
        self._task_of_output = [task.name for task in tasks for _ in range(task.loss.outputs)]
        biased = {self._task_of_output[bias.output] for bias in biases}
        self.tallies = {task.name: LabelTally.empty(task) for task in tasks if task.name in biased}
        """Only the tasks whose estimate is not final yet have one."""

    def observe(self, rows: pa.Table, negative_rate: float) -> np.ndarray | None:
        """Takes in a global batch's labels. Returns each output's change, or None once all are final."""
        if not self.tallies:
            return None
        targets = Targets.of(rows, self.tasks, self.weight_column, negative_rate, torch.from_numpy)
        changes = {task.name: np.zeros(task.loss.outputs) for task in self.tasks}
        for name, labels, weights in zip(changes, targets.labels.numpy(), targets.weights.numpy(), strict=True):
            if tally := self.tallies.get(name):
                before = tally.outputs()
                # Where the loss makes up for thinned negatives by a shift, their weights have not.
                tally.add(labels, np.where(labels == 0, weights * math.exp(targets.logit_shift), weights))
                changes[name] = tally.outputs() - before
                if tally.is_final:
                    del self.tallies[name]
        return np.concatenate(list(changes.values()))

    @torch.no_grad()
    def apply(self, changes: np.ndarray | None) -> None:
        """Adds what `observe` returned to the model's biases."""
        if changes is None:
            return
        for bias in self.biases:
            if change := float(changes[bias.output]):
                bias.parameter.view(-1)[bias.index] += change

    def skip_trained(self, parameter_names: Collection[str]) -> None:
        """Stops estimating for the tasks whose bias is among these parameters, which come from a trained model."""
        for bias in self.biases:
            if bias.name in parameter_names:
                self.tallies.pop(self._task_of_output[bias.output], None)

    def state(self) -> dict[str, Tensor]:
        """Returns what a checkpoint must keep."""
        return {STATE_KEY.format(name): torch.tensor(tally.totals) for name, tally in self.tallies.items()}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Resumes from `state`. The estimate of a task that it lacks is final."""
        self.tallies = {
            task.name: LabelTally(task, state[key].numpy().copy())
            for task in self.tasks
            if (key := STATE_KEY.format(task.name)) in state
        }
