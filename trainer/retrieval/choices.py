"""Who chose which item: the store's positive rows as pairs of keys, and the queries that a holdout makes of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from features.store.manifest import ROW_ID, TIME
from trainer.config.segments import Segment
from trainer.config.stored_columns import NO_GROUP, group_keys
from trainer.data.plan import places
from trainer.data.rows import StoredRows
from trainer.data.splits import draws
from trainer.retrieval.catalogue import Catalogue
from trainer.serving.stored.items import SeenItems

CHOICE = np.dtype([("user", np.int64), ("item", np.int64), ("time", np.int64), ("row", np.int64)])


@dataclass(frozen=True)
class Queries:
    """One for each user, with the features of its first row. A row without a user is a query of its own."""

    rows: np.ndarray
    """The ids of those rows, in order."""
    users: np.ndarray
    items: list[np.ndarray]
    """The keys of all that each went on to choose."""
    choices: int


class Choices:
    """`user` and `item` are columns of keys."""

    def __init__(self, rows: StoredRows, user: str | None, item: str) -> None:
        self.rows, self.user, self.item = rows, user, item
        self._pairs: dict[Segment, np.ndarray] = {}
        self._counts: dict[Segment, tuple[np.ndarray, np.ndarray]] = {}

    def _read(self, segments: Sequence[Segment]) -> Iterator[np.ndarray]:
        for table in self.rows.tables(segments, [self.item, TIME, ROW_ID, *filter(None, [self.user])]):
            found = np.empty(len(table), CHOICE)
            found["user"] = group_keys(table, self.user) if self.user else NO_GROUP
            found["item"], (found["time"], found["row"]) = group_keys(table, self.item), places(table)
            yield found[found["item"] != NO_GROUP]

    def can_read(self, day: date) -> bool:
        """False for a day that was built before the item, the user or the label was in the pipeline."""
        stored, absent = self.rows.manifests[day].columns, self.rows.features.absent_on(day)
        keys = filter(None, [self.item, self.user])
        return self.rows.label in stored and all(key in stored or key.removesuffix("__key") in absent for key in keys)

    def counts(self, segments: Sequence[Segment], catalogue: Catalogue) -> np.ndarray:
        """How often each of its items was chosen."""
        counts = np.zeros(len(catalogue), np.int64)
        for segment in segments:
            if segment not in self._counts:
                parts = [np.unique(each["item"], return_counts=True) for each in self._read([segment])]
                keys, own = (np.concatenate([np.zeros(0, np.int64), *(part[n] for part in parts)]) for n in (0, 1))
                keys, places = np.unique(keys, return_inverse=True)
                self._counts[segment] = keys, np.bincount(places, own, len(keys)).astype(np.int64)
            places = catalogue.places(self._counts[segment][0])
            counts[places[places >= 0]] += self._counts[segment][1][places >= 0]
        return counts

    def seen(self, segments: Sequence[Segment], catalogue: Catalogue, among: np.ndarray | None = None) -> SeenItems:
        for segment in (segment for segment in segments if segment not in self._pairs):
            parts = (
                np.stack([each["user"], each["item"]])[:, each["user"] != NO_GROUP] for each in self._read([segment])
            )
            self._pairs[segment] = _distinct(parts)
        users, items = np.hstack([_distinct([]), *(self._pairs[segment] for segment in segments)])
        if among is not None:
            users, items = users[wanted := np.isin(users, among)], items[wanted]
        pairs = np.stack([users, places := catalogue.places(items)])
        return SeenItems(*_distinct([pairs[:, places >= 0]]))

    def queries(self, segments: Sequence[Segment], most: int) -> Queries:
        """Of more than `most`, always the same ones."""
        held, new = [np.empty(0, CHOICE)], 0
        for found in self._read(segments):
            found["user"] = np.where(found["user"] == NO_GROUP, -2 - found["row"], found["user"])
            held.append(found)
            if (new := new + len(found)) > max(2**20, len(held[0])):
                held, new = [_sampled(np.concatenate(held), most)], 0
        found = _sampled(np.concatenate(held), most)
        found = found[np.lexsort((found["row"], found["time"], found["user"]))]
        firsts = np.unique(found["user"], return_index=True)[1]
        items, order = np.split(found["item"], firsts[1:]), np.argsort(found["row"][firsts])
        chosen = found[firsts[order]]
        return Queries(chosen["row"].copy(), chosen["user"].copy(), [np.unique(items[n]) for n in order], len(found))


def _distinct(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Of pairs [2, n], in order."""
    pairs = np.hstack([np.zeros((2, 0), np.int64), *parts])
    pairs = pairs[:, np.lexsort(pairs[::-1])]
    return np.ascontiguousarray(pairs[:, np.diff(pairs, axis=1, prepend=-1).any(0)])


def _sampled(found: np.ndarray, most: int) -> np.ndarray:
    distinct = np.unique(drawn := draws(found["user"], 0, 2))
    return found if len(distinct) <= most else found[drawn < distinct[most]]


def earlier(segments: Sequence[Segment], days: Sequence[date]) -> list[Segment]:
    """What is known when these rows are judged: the `days` before them, and their own days' other parts."""
    found = list(map(Segment, days))
    for own in segments:
        if own.start:
            found.append(Segment(own.day, stop=own.start))
        if own.split and own.part != "train":
            found.append(replace(own, part="train"))
            found += [replace(own, part="validation")] * (own.part == "test" and own.split.validation > 0)
    return found
