"""A model's tasks: the rows and labels that each has, and the scores that come of its outputs."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from features.columns.column import Column
from features.runtime.errors import RecmillError
from trainer.config.sections.tasks import METRICS, Loss
from trainer.config.segments import DUE_COLUMN_PREFIX
from trainer.metrics import probabilities


class Task(BaseModel):
    """With stored columns in the place of the pipeline file's names."""

    name: str
    label: str
    loss: Loss = Loss()
    weight: float = 1
    min_weight: float = 0.5
    space: str | None = None
    sample_weight: str | None = None
    metrics: list[str] | None = None
    k: int | None = None
    """For retrieval, where its recall is judged. Its loss then only says that a score is a plain number."""
    waits: list[str] | None = None
    """In a model that learns any outcome, those that must be known of a row before this task takes it."""

    @property
    def lead(self) -> str:
        """The metric that it is judged by."""
        return f"recall_at_{self.k}" if self.k else METRICS[self.loss.kind][0]

    @property
    def subject(self) -> str:
        """What its score predicts, in words."""
        if self.k:
            return f"the items that get {self.label}"
        kind = {"binary": "", "classes": f" in {self.loss.classes} classes", "number": " as a number"}[self.loss.kind]
        return self.label + kind + f" given {self.space}" * bool(self.space)

    @property
    def reported(self) -> list[str]:
        return [name for name in METRICS[self.loss.kind] if self.metrics is None or name in (self.lead, *self.metrics)]

    @property
    def columns(self) -> list[str]:
        """Those that `labels` reads."""
        return [self.label, *filter(None, [self.space, self.due])]

    @property
    def due(self) -> str | None:
        """The column in which the reader marks the rows that are this task's now."""
        return None if self.waits is None else DUE_COLUMN_PREFIX + ",".join(self.waits)

    def labels(self, rows: pa.Table) -> np.ndarray:
        """NaN for the rows that do not count: those without a label, and those outside its sample space."""
        labels = rows[self.label].to_numpy()
        if self.space:
            inside = Column.of(rows, self.space).number().to_numpy(zero_copy_only=False) > 0
            labels = np.where(inside, labels, np.float32("nan"))
        if self.due in rows.column_names:
            labels = np.where(rows[self.due].to_numpy(), labels, np.float32("nan"))
        if self.loss.kind != "number":
            other = (labels < 0) | (labels >= self.loss.classes) | (labels > np.floor(labels))
            if other.any():
                raise RecmillError(self._bad_label(labels[other][0]))
        return labels

    def _bad_label(self, value: float) -> str:
        if self.loss.kind == "classes":
            return f"Label {self.label} must be a class from 0 to {self.loss.classes - 1}, and holds {value:g}."
        return (
            f"Label {self.label} must be 0 or 1 to be trained on, and holds {value:g}. "
            "Make it a condition, such as `rating >= 4`, or give it the loss l2."
        )

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        """From its own outputs [rows, outputs]: one number a row, unless it has more than two classes."""
        if self.loss.kind == "classes":
            return outputs
        return outputs[:, 0] if self.loss.outputs == 1 else outputs[:, 1] - outputs[:, 0]

    def scores(self, logits: np.ndarray) -> np.ndarray:
        if self.loss.kind == "binary":
            return probabilities(logits)
        values = logits.astype(np.float64)
        if self.loss.kind == "number":
            return values
        return np.exp(values - np.logaddexp.reduce(values, axis=1, keepdims=True))


class Tasks:
    """The first is the main one. Its metrics and scores go by the plain names, whatever other tasks there are."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.all, self.main = list(tasks), tasks[0]
        self.outputs = {task.name: task.loss.outputs for task in tasks}
        edges = np.cumsum([0, *self.outputs.values()]).tolist()
        self.width, self._spans = edges[-1], list(map(slice, edges, edges[1:]))

    @classmethod
    def binary(cls, *labels: str) -> "Tasks":
        return cls([Task(name=label, label=label) for label in labels])

    def __iter__(self) -> Iterator[Task]:
        return iter(self.all)

    def __len__(self) -> int:
        return len(self.all)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for task in self for column in task.columns))

    @property
    def dues(self) -> list[str]:
        """None unless it learns an outcome."""
        return list(dict.fromkeys(task.due for task in self if task.due))

    def named(self, metric: str, task: Task) -> str:
        """As a report has it."""
        return f"{metric}/{task.name}" if len(self) > 1 else metric

    @property
    def subjects(self) -> dict[str, str]:
        """What each column of scores predicts."""
        return {"score": self.main.subject} | {f"score_{task.name}": task.subject for task in self if len(self) > 1}

    def definition(self) -> dict[str, object]:
        """What gives a model's outputs their meaning. One binary task's is in its label."""
        own = [[task.name, task.label, task.loss.kind, task.loss.outputs] for task in self]
        return {} if own == [[self.main.label, self.main.label, "binary", 1]] else {"tasks": own}

    def logits(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {task.name: task.logits(outputs[:, span]) for task, span in zip(self, self._spans, strict=True)}

    def scores(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {task.name: task.scores(own) for task, own in zip(self, self.logits(outputs).values(), strict=True)}

    def score_columns(self, outputs: np.ndarray) -> pa.Table:
        """`score`, and with several tasks `score_<task>` for each."""
        arrays = {name: _to_arrow(own) for name, own in self.scores(outputs).items()}
        by_task = {f"score_{name}": own for name, own in arrays.items()} if len(self) > 1 else {}
        return pa.table({"score": arrays[self.main.name]} | by_task)


def _to_arrow(scores: np.ndarray) -> pa.Array:
    if scores.ndim == 1:
        return pa.array(scores)
    return pa.ListArray.from_arrays(np.arange(len(scores) + 1, dtype=np.int32) * scores.shape[1], scores.ravel())
