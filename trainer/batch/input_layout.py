"""Where each feature lies in the two arrays that a model takes: embeddings [batch, slots, dim], and numbers."""

import numpy as np

from features.config.feature_set import FeatureSet
from features.operators.point_in_time.timeline import TimelineFeature
from features.runtime.compiled import compiled
from trainer.batch.examples import Bags, Examples, number_columns

BATCH, MOST_SLOTS = 8192, 2**19


class InputLayout:
    """A sequence that is read step by step has a slot for each step, as if each were a feature of its own.

    So the tables only ever sum bags, on any sharding and at any precision. The numbers end with each such sequence's
    count of steps.
    """

    def __init__(self, features: FeatureSet) -> None:
        stored = features.stored
        self.steps = {name: own.step_count for name, own in stored.items() if own.stepped}
        self.slots = {name: self.steps.get(name, 1) for name in features.fields}
        self.columns = number_columns(features)
        self.stepped_fields = [name for name in self.slots if name in self.steps]
        self.lanes = {n: f.lanes for n, f in features.read.items() if isinstance(f, TimelineFeature) and f.table_rows}
        self.table_slots = {name: (self.slots | self.lanes)[name] for own in features.tables.values() for name in own}
        keys = {
            name: [f"{name}__{n}" for n in range(count)] if features.features[name].stepped else [name]
            for name, count in self.table_slots.items()
        }
        self.slot_names = {table: [key for name in own for key in keys[name]] for table, own in features.tables.items()}
        self.keys, self.table_keys = ([key for name in own for key in keys[name]] for own in (self.slots, keys))
        """The rows' slots; and those with the timelines' lanes among them."""
        self.numbers = sum(self.columns.values()) + len(self.stepped_fields)
        self.batch = max(2, min(BATCH, MOST_SLOTS // max(1, sum(self.steps.values()))))
        """How many rows to score at a time."""

    def places(self, name: str) -> tuple[list[int], list[int]]:
        """A feature's slots, and its columns of the numbers."""
        owners = [each for each, count in self.slots.items() for _ in range(count)]
        columns = [*(each for each, count in self.columns.items() for _ in range(count)), *self.stepped_fields]
        return [n for n, each in enumerate(owners) if each == name], [
            n for n, each in enumerate(columns) if each == name
        ]

    def spread(self, examples: Examples) -> Examples:
        """A stepped feature's bags become those of its first slot, then those of its second, and so on."""
        if not self.stepped_fields:
            return examples
        bags, counts = dict(examples.bags), np.empty((len(examples), len(self.stepped_fields)), np.float32)
        for column, name in enumerate(self.stepped_fields):
            own = bags[name]
            order, offsets, counts[:, column] = _by_step(own.steps, own.offsets, self.steps[name])
            bags[name] = Bags(own.ids[order], offsets, None if own.weights is None else own.weights[order])
        return Examples(bags, np.hstack([examples.dense, counts]))


@compiled
def _by_step(steps: np.ndarray, offsets: np.ndarray, slots: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A counting sort. Gives the ids' new order, the new offsets, and how far each row's steps go."""
    rows = len(offsets) - 1
    bounds, counts = np.zeros(slots * rows + 2, np.int64), np.zeros(rows, np.float32)
    for row in range(rows):
        for place in range(offsets[row], offsets[row + 1]):
            bounds[steps[place] * rows + row + 2] += 1
            counts[row] = max(counts[row], steps[place] + 1)
    bounds, order = np.cumsum(bounds), np.empty(len(steps), np.int64)
    for row in range(rows):
        for place in range(offsets[row], offsets[row + 1]):
            bag = steps[place] * rows + row + 1
            order[bounds[bag]] = place
            bounds[bag] += 1
    return order, bounds[:-1], counts
