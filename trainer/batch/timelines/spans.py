"""Each row's events, as a run within a log that many rows share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from trainer.batch.timelines.log import EventLog


@dataclass(frozen=True)
class Spans:
    log: "EventLog"
    starts: np.ndarray
    stops: np.ndarray
    now: np.ndarray
    """The rows' own times, in microseconds."""

    def __getitem__(self, rows: slice | np.ndarray) -> "Spans":
        return Spans(self.log, self.starts[rows], self.stops[rows], self.now[rows])

    @classmethod
    def joined(cls, parts: Sequence["Spans"]) -> "Spans":
        """They have one log."""
        return cls(parts[0].log, *map(np.concatenate, zip(*((p.starts, p.stops, p.now) for p in parts), strict=True)))

    def places(self) -> np.ndarray:
        """Of the events that any row sees."""
        size = len(self.log.times) + 1
        return np.flatnonzero(
            np.cumsum(np.bincount(self.starts, minlength=size) - np.bincount(self.stops, minlength=size))
        )
