"""Initialises each output bias of a new model to its label's base rate.

An optimizer moves a bias by about its learning rate per step, so the bias of a rare label would need thousands of steps
to get there. The rate is a running estimate over the first training batches, and each change in the estimate is added
to the bias. The result therefore does not depend on where a job ends, and a task with delayed labels is initialised
when they arrive.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.config.tasks import Task, Tasks
from trainer.models.output_biases import OutputBias
from trainer.objectives.ranking.targets import Targets

STATE_KEY_TEMPLATE = "base rates/{}"
ENOUGH_ROWS = 1000
"""An estimate is final once every class has had this many rows, or a numeric label this many non-zero rows."""


@dataclass
class LabelTally:
    """The running totals of one task's labels, with a column for each class, or one for a numeric label."""

    task: Task
    totals: np.ndarray
    """[3, classes]: the count of non-zero values, their weighted sum, and the sum of all weights.

    A class label counts as a one-hot vector of values. Checkpoints store this array.
    """

    @classmethod
    def empty(cls, task: Task) -> "LabelTally":
        """Returns the totals of no rows."""
        return cls(task, np.zeros((3, 1 if task.loss.kind == "number" else task.loss.classes)))

    @property
    def is_final(self) -> bool:
        """Whether there have been enough rows to stop estimating."""
        nonzero_counts, _, _ = self.totals
        return bool(nonzero_counts.min() >= ENOUGH_ROWS)

    def totals_of(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns what some rows add to `totals`, given their labels and weights, both [rows]."""
        labels, weights = labels[weights > 0].astype(np.float64), weights[weights > 0].astype(np.float64)
        totals = np.zeros_like(self.totals)
        if self.task.loss.kind == "number":
            totals[0], totals[1] = np.count_nonzero(labels), (labels * weights).sum()
        else:
            totals[0] = np.bincount(labels.astype(int), minlength=self.task.loss.classes)
            totals[1] = np.bincount(labels.astype(int), weights, self.task.loss.classes)
        totals[2] = weights.sum()
        return totals

    def bias_values(self) -> np.ndarray:
        """Returns the outputs of a model that predicts the mean label for every row, or zeros before any label."""
        nonzero_counts, weighted_sums, total_weight = self.totals
        if not total_weight.any():
            return np.zeros(self.task.loss.outputs)
        if self.task.loss.kind == "number":
            return np.asarray(weighted_sums / total_weight)
        # Adding half a row to each class keeps a class that has not occurred yet from having a probability of 0.
        log_counts = np.log(weighted_sums / total_weight * nonzero_counts.sum() + 0.5)
        if self.task.loss.outputs == 1:
            return np.diff(log_counts)  # the log-odds
        return np.asarray(log_counts - log_counts.mean())


class BaseRates:
    """Estimates the base rates and moves the biases to match. All ranks change them alike."""

    def __init__(self, tasks: Tasks, biases: list[OutputBias]) -> None:
        self.tasks, self.biases = tasks, biases
        self._task_of_output = [task.name for task in tasks for _ in range(task.loss.outputs)]
        tasks_with_bias = {self._task_of_output[bias.output] for bias in biases}
        self.tallies = {task.name: LabelTally.empty(task) for task in tasks if task.name in tasks_with_bias}
        """Only the tasks whose estimate is not final yet have one."""

    def observe(self, targets: Targets, all_reduce: Callable[[Tensor], Tensor] | None = None) -> np.ndarray | None:
        """Takes in a batch's targets, on the host. Returns each output bias's change, or None once all are final.

        Pass `all_reduce` if the targets are only this rank's share.
        """
        if not self.tallies:
            return None
        changes = {task.name: np.zeros(task.loss.outputs) for task in self.tasks}
        for task, labels, weights in zip(self.tasks, targets.labels.numpy(), targets.weights.numpy(), strict=True):
            if tally := self.tallies.get(task.name):
                before = tally.bias_values()
                # If the loss corrects negative downsampling by a logit shift, the weights do not, so correct them here.
                totals = tally.totals_of(
                    labels, np.where(labels == 0, weights * math.exp(targets.logit_shift), weights)
                )
                tally.totals += all_reduce(torch.from_numpy(totals)).numpy() if all_reduce else totals
                changes[task.name] = tally.bias_values() - before
                if tally.is_final:
                    del self.tallies[task.name]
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
        return {STATE_KEY_TEMPLATE.format(name): torch.tensor(tally.totals) for name, tally in self.tallies.items()}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Resumes from `state`. A task without an entry there has its final estimate."""
        self.tallies = {
            task.name: LabelTally(task, state[key].numpy().copy())
            for task in self.tasks
            if (key := STATE_KEY_TEMPLATE.format(task.name)) in state
        }
