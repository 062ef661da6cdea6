"""Names for stretches of the store's rows, which checkpoints and exports keep."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

Cut = tuple[int, int]
"""A place among a day's rows: an event time in microseconds, and a row id to break ties."""
DUE_COLUMN_PREFIX = "__due:"
"""Begins the name of a column that the reader makes, and the outcomes that it waits for follow."""
SplitPart = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class Split:
    """Deals rows into parts: at random by their ids, or by their place among the events of a key over some days."""

    test: float
    validation: float
    seed: int = 0
    by: str | None = None
    """A stored column."""
    days: tuple[date, date] | None = None


@dataclass(frozen=True)
class Segment:
    """The rows of a day from `start` up to, and without, `stop`; or its rows in one part of a split.

    For a task that waits for an outcome, they are the rows whose windows close then, of that day and of earlier ones.
    """

    day: date
    start: Cut | None = None
    stop: Cut | None = None
    split: Split | None = None
    part: SplitPart = "train"
    without: tuple[date, ...] = ()
    """Earlier days whose rows are to be left out."""


@dataclass(frozen=True)
class TrainedDay:
    """A day that was trained on from its beginning: all of it, or up to `stop`, or a split's training part."""

    content: str
    stop: Cut | None = None
    split: Split | None = None


def without_trained_rows(segments: Iterable[Segment], trained: Mapping[date, TrainedDay]) -> list[Segment]:
    """A day of which it cannot be told which rows are left counts as trained on."""
    left = []
    for segment in segments:
        done = trained.get(segment.day)
        if done and not (done.split and done.split == segment.split and segment.part != "train"):
            if done.stop is None or (segment.stop and segment.stop <= done.stop):
                continue
            segment = replace(segment, start=max(segment.start or done.stop, done.stop))
        left.append(segment)
    return left


def unseen_segments(days: Iterable[date], trained: Mapping[date, TrainedDay]) -> list[Segment]:
    """The rows of these days that a model has not trained on, from its first day on. Of a split, the test rows."""
    later = (day for day in days if day >= min(trained, default=day))
    segments = (
        Segment(day, split=own.split, part="test") if (own := trained.get(day)) else Segment(day) for day in later
    )
    return without_trained_rows(segments, trained)


@dataclass(frozen=True)
class ReadOrder:
    """All that decides, beside the data, which rows are read and in which order."""

    seed: int = 0
    shuffled: bool = False
    window_days: int | None = None
    negative_rate: float = 1


@dataclass(frozen=True)
class TrainingPhase:
    """Rows that are trained on under one map, and how far that has come."""

    segments: list[Segment]
    contents: list[str]
    order: ReadOrder
    epochs: int = 1
    epoch: int = 0
    position: int = 0
    """A row offset in the epoch's order."""
    best: tuple[int, int, float] | None = None
    """The checkpoint that has done best on the validation rows: its number, its epoch and its merit."""

    @property
    def validation(self) -> list[Segment]:
        return [replace(each, part="validation") for each in self.segments if each.split and each.split.validation]

    @property
    def as_trained(self) -> dict[date, TrainedDay]:
        """A split that took over in the midst of a day has no rows left that are surely held out."""
        return {
            each.day: TrainedDay(content, each.stop, None if each.start else each.split)
            for each, content in zip(self.segments, self.contents, strict=True)
        }
