"""A batch in the form that fbgemm's tables take, so that a step makes the same few calls for any number of features."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from features.columns.ragged import lengths_to_offsets
from trainer.batch.bags import Bags, concatenate_optional
from trainer.batch.feature_batch import EventSpans, FeatureBatch
from trainer.batch.input_layout import InputLayout


@dataclass(frozen=True)
class PackedBatch:
    """A `FeatureBatch` with its bags laid out as in a `KeyedJaggedTensor`: every row of one key, then of the next."""

    keys: list[str]
    """The names of the id features or, once the steps are expanded, of the slots. These are not ZCH keys."""
    ids: np.ndarray
    offsets: np.ndarray
    """[keys * rows + 1]"""
    weights: np.ndarray | None
    """[ids], if any feature has weights. The ids of an unweighted feature then have weight 1."""
    numbers: np.ndarray
    """[rows, numbers]"""
    steps: np.ndarray | None = None
    """[ids], if any feature is read step by step. The ids of the other features then have step 0."""
    timelines: dict[str, EventSpans] = field(default_factory=dict)

    @classmethod
    def pack(cls, batch: FeatureBatch, weighted: bool, stepped: bool) -> "PackedBatch":
        """Concatenates all bags. `weighted` and `stepped` say whether the result has weights, and steps."""
        parts = []
        for bags in batch.bags.values():
            weights = steps = None
            if weighted:
                weights = np.ones(len(bags.ids), np.float32) if bags.weights is None else bags.weights
            if stepped:
                steps = np.zeros(len(bags.ids), np.int32) if bags.steps is None else bags.steps
            parts.append(Bags(bags.ids, bags.offsets, weights, steps))
        bags = Bags.concat(parts) if parts else Bags(np.zeros(0, np.int64), np.zeros(1, np.int64))
        return cls(list(batch.bags), bags.ids, bags.offsets, bags.weights, batch.numbers, bags.steps, batch.timelines)

    @classmethod
    def concat(cls, parts: Sequence["PackedBatch"]) -> "PackedBatch":
        """The rows of all parts, in order."""
        first = parts[0]
        if len(parts) == 1:
            return first
        key_offsets = [part.offset_per_key for part in parts]
        id_runs = [
            (part, slice(offsets[key], offsets[key + 1]))
            for key in range(len(first.keys))
            for part, offsets in zip(parts, key_offsets, strict=True)
        ]
        lengths = np.hstack([part.lengths for part in parts])
        numbers = np.vstack([part.numbers for part in parts])
        timelines = {name: EventSpans.concat([part.timelines[name] for part in parts]) for name in first.timelines}
        return replace(first._gather(id_runs, lengths, numbers), timelines=timelines)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "PackedBatch":
        timelines = {name: spans[rows] for name, spans in self.timelines.items()}
        return replace(self.padded_slice(rows, rows.stop - rows.start), timelines=timelines)

    @property
    def offset_per_key(self) -> np.ndarray:
        """[keys + 1]: where each key's ids begin, and where the last one's end."""
        return self.offsets[np.arange(len(self.keys) + 1) * len(self)]

    @property
    def lengths(self) -> np.ndarray:
        """[keys, rows]: the number of ids in each bag."""
        return np.diff(self.offsets).reshape(len(self.keys), len(self))

    def unpack(self) -> FeatureBatch:
        """The same batch with separate bags for each key. Their ids are views of this batch's."""
        all_bags = Bags(self.ids, self.offsets, self.weights, self.steps)
        row_count = len(self)
        bags = {name: all_bags[key * row_count : (key + 1) * row_count] for key, name in enumerate(self.keys)}
        return FeatureBatch(bags, self.numbers, self.timelines)

    def expand_steps(self, layout: InputLayout) -> "PackedBatch":
        """The same batch with a key for each slot, as `InputLayout.expand_steps` makes it."""
        if not layout.stepped_id_features:
            return self
        expanded = layout.expand_steps(self.unpack())
        bags = Bags.concat([replace(part, steps=None) for part in expanded.bags.values()])
        return PackedBatch(layout.row_slot_names, bags.ids, bags.offsets, bags.weights, expanded.numbers)

    def take(self, row_indices: np.ndarray) -> "PackedBatch":
        """Returns the given rows, in the given order."""
        bag_indices = (np.arange(len(self.keys))[:, None] * len(self) + row_indices).ravel()
        bags = Bags(self.ids, self.offsets, self.weights, self.steps).take(bag_indices)
        timelines = {name: spans[row_indices] for name, spans in self.timelines.items()}
        return PackedBatch(
            self.keys, bags.ids, bags.offsets, bags.weights, self.numbers[row_indices], bags.steps, timelines
        )

    def padded_slice(self, rows: slice, size: int) -> "PackedBatch":
        """Returns the slice `rows`, padded with empty rows up to `size`.

        The timelines are dropped, unless the result is this whole batch.
        """
        row_count = rows.stop - rows.start
        if row_count == size == len(self):
            return self
        lengths = np.zeros((len(self.keys), size), np.int64)
        lengths[:, :row_count] = self.lengths[:, rows]
        numbers = np.zeros_like(self.numbers, shape=(size, self.numbers.shape[1]))
        numbers[:row_count] = self.numbers[rows]
        first_bags = np.arange(len(self.keys)) * len(self)
        id_runs = map(slice, self.offsets[first_bags + rows.start], self.offsets[first_bags + rows.stop])
        return self._gather([(self, run) for run in id_runs], lengths, numbers)

    def _gather(
        self, id_runs: list[tuple["PackedBatch", slice]], lengths: np.ndarray, numbers: np.ndarray
    ) -> "PackedBatch":
        """Builds a batch with the same keys. It concatenates slices of batches' ids, and cuts bags of `lengths`."""
        ids = np.concatenate([self.ids[:0], *(part.ids[run] for part, run in id_runs)])
        weights = concatenate_optional([part.weights[run] for part, run in id_runs if part.weights is not None])
        steps = concatenate_optional([part.steps[run] for part, run in id_runs if part.steps is not None])
        return PackedBatch(self.keys, ids, lengths_to_offsets(lengths.ravel()), weights, numbers, steps)
