"""A batch in the form that the tables' kernel takes, so that a step costs the same few calls for any features."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from features.columns.ragged import lengths_to_offsets
from trainer.batch.examples import Bags, Examples, joined
from trainer.batch.input_layout import InputLayout
from trainer.batch.timelines.spans import Spans


@dataclass(frozen=True)
class Packed:
    """The bags of `Examples` end to end: all rows of the first field, then all of the second."""

    fields: list[str]
    ids: np.ndarray
    offsets: np.ndarray
    """[fields * rows + 1]"""
    weights: np.ndarray | None
    """If any field has them. Those of the other fields are 1."""
    dense: np.ndarray
    steps: np.ndarray | None = None
    """Likewise, and 0 for the other fields."""
    timelines: dict[str, Spans] = field(default_factory=dict)

    @classmethod
    def of(cls, examples: Examples, weighted: bool, stepped: bool) -> "Packed":
        def filled(given: np.ndarray | None, wanted: bool, filler: np.generic, count: int) -> np.ndarray | None:
            return None if not wanted else np.full(count, filler) if given is None else given

        parts = [
            Bags(
                own.ids,
                own.offsets,
                filled(own.weights, weighted, np.float32(1), len(own.ids)),
                filled(own.steps, stepped, np.int32(0), len(own.ids)),
            )
            for own in examples.bags.values()
        ]
        bags = Bags.end_to_end(parts) if parts else Bags(np.zeros(0, np.int64), np.zeros(1, np.int64))
        return cls(
            list(examples.bags), bags.ids, bags.offsets, bags.weights, examples.dense, bags.steps, examples.timelines
        )

    def __len__(self) -> int:
        return len(self.dense)

    @property
    def bounds(self) -> np.ndarray:
        """Where each field's ids begin, and where the last one's end."""
        return self.offsets[np.arange(len(self.fields) + 1) * len(self)]

    @property
    def lengths(self) -> np.ndarray:
        """[fields, rows]"""
        return np.diff(self.offsets).reshape(len(self.fields), len(self))

    def examples(self) -> Examples:
        every, rows = Bags(self.ids, self.offsets, self.weights, self.steps), len(self)
        bags = {name: every[n * rows : (n + 1) * rows] for n, name in enumerate(self.fields)}
        return Examples(bags, self.dense, self.timelines)

    def spread(self, layout: InputLayout) -> "Packed":
        """With a field for each of the layout's slots."""
        if not layout.stepped_fields:
            return self
        examples = layout.spread(self.examples())
        bags = Bags.end_to_end([replace(own, steps=None) for own in examples.bags.values()])
        return Packed(layout.keys, bags.ids, bags.offsets, bags.weights, examples.dense)

    def share(self, own: slice, size: int) -> "Packed":
        """Those rows, and then empty ones up to `size`."""
        if own.stop - own.start == size == len(self):
            return self
        lengths, dense = (
            np.zeros((len(self.fields), size), np.int64),
            np.zeros_like(self.dense, shape=(size, self.dense.shape[1])),
        )
        lengths[:, : own.stop - own.start], dense[: own.stop - own.start] = self.lengths[:, own], self.dense[own]
        firsts = np.arange(len(self.fields)) * len(self)
        spans = list(map(slice, self.offsets[firsts + own.start], self.offsets[firsts + own.stop]))
        return self._of([(self, span) for span in spans], lengths, dense)

    @classmethod
    def joined(cls, parts: Sequence["Packed"]) -> "Packed":
        if len(parts) == 1:
            return parts[0]
        bounds = [part.bounds for part in parts]
        spans = [
            (part, slice(own[number], own[number + 1]))
            for number in range(len(parts[0].fields))
            for part, own in zip(parts, bounds, strict=True)
        ]
        lengths, dense = np.hstack([part.lengths for part in parts]), np.vstack([part.dense for part in parts])
        timelines = {name: Spans.joined([part.timelines[name] for part in parts]) for name in parts[0].timelines}
        return replace(parts[0]._of(spans, lengths, dense), timelines=timelines)

    def _of(self, spans: list[tuple["Packed", slice]], lengths: np.ndarray, dense: np.ndarray) -> "Packed":
        ids = np.concatenate([self.ids[:0], *(part.ids[span] for part, span in spans)])
        weights = joined([part.weights[span] for part, span in spans if part.weights is not None])
        steps = joined([part.steps[span] for part, span in spans if part.steps is not None])
        return Packed(self.fields, ids, lengths_to_offsets(lengths.ravel()), weights, dense, steps)
