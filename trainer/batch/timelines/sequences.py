"""Deals rows into sequences, each of which takes one pass through a model, and those into shares of equal work."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from features.columns.ragged import concat_ranges
from features.config.feature_set import FeatureSet
from features.runtime.compiled import compiled
from features.zch.layout import U, mix
from trainer.batch.examples import Examples
from trainer.batch.timelines.spans import Spans

TOKENS_AT_A_TIME = 2**15
"""About so many make one pass in scoring."""


@dataclass(frozen=True)
class Quota:
    """Of each id of a field, only the latest events are read. An event without one is passed over."""

    field: str
    kinds: int
    events: int


@dataclass(frozen=True)
class Reading:
    """How a model reads its timelines. Rows may share a sequence if they agree in these and in the `context`."""

    features: FeatureSet
    width: int
    """The model's, which tells the attention's share of the work."""
    context: Sequence[str] = ()
    quota: Quota | None = None
    stochastic_length: float | None = None

    def quota_of(self, timeline: str) -> Quota | None:
        return self.quota if self.quota and self.quota.field in self.features.timelines[timeline].fields else None

    def most_events(self, timeline: str) -> int:
        length, quota = (
            self.features.features[self.features.timelines[timeline].clock].step_count,
            self.quota_of(timeline),
        )
        return min(length, quota.kinds * quota.events) if quota else length

    def sequences(self, rows: Examples, columns: Mapping[str, int], owners: np.ndarray | None = None) -> "Sequences":
        """`columns` has how many numbers each feature has. A sequence has the events of its last row."""
        if owners is None:
            owners = self._alike(rows, columns) if rows.timelines else np.arange(len(rows))
        lasts = len(owners) - 1 - np.unique(owners[::-1], return_index=True)[1]
        windows = {name: own[lasts] for name, own in rows.timelines.items()}
        lengths = {
            name: _within_quota(*_kinds(own, quota), own.stops - own.starts, None)
            if (quota := self.quota_of(name))
            else own.stops - own.starts
            for name, own in windows.items()
        }
        return Sequences(self, rows, owners, windows, lengths)

    def _alike(self, rows: Examples, columns: Mapping[str, int]) -> np.ndarray:
        parts = [each for own in rows.timelines.values() for each in (own.starts, own.stops, own.now)]
        owners = [name for name, count in columns.items() for _ in range(count)]
        parts += list(rows.dense[:, [name in self.context for name in owners]].T.copy().view(np.int32))
        for own in (own for name, own in rows.bags.items() if name in self.context):
            extras = [each.view(np.int32) for each in (own.weights, own.steps) if each is not None]
            parts += [_digests(values.astype(np.int64), own.offsets) for values in (own.ids, *extras)]
        return np.unique(np.stack(parts, 1), axis=0, return_inverse=True)[1].ravel()


@dataclass(frozen=True)
class Events:
    """Some sequences' events end to end, oldest first. Their rows are in the order of the sequences."""

    values: Examples
    times: np.ndarray
    lengths: np.ndarray
    owners: np.ndarray
    """[rows]"""
    unseen: np.ndarray
    """[rows]. How many of its sequence's last events come after each."""
    now: np.ndarray


@dataclass(frozen=True)
class Sequences:
    reading: Reading
    rows: Examples
    owners: np.ndarray
    windows: dict[str, Spans]
    lengths: dict[str, np.ndarray]

    def shortened(self, rng: np.random.Generator) -> "Sequences":
        """Stochastic length: most long histories keep only their latest events, and those that their rows follow."""
        if not (alpha := self.reading.stochastic_length):
            return self
        lengths = {}
        for name, own in self.lengths.items():
            budget = self.reading.most_events(name) ** alpha
            least = np.full(len(own), int(budget**0.5 + 1e-9))
            np.maximum.at(least, self.owners, self._unseen(name) + 1)
            lengths[name] = np.where(rng.random(len(own)) * own**2 < budget, own, np.minimum(own, least))
        return replace(self, lengths=lengths)

    def sizes(self, chosen: np.ndarray) -> tuple[int, int]:
        """Their rows, and the most events that they have of any timeline."""
        events = max((int(own[chosen].sum()) for own in self.lengths.values()), default=0)
        return int(np.bincount(self.owners)[chosen].sum()), events

    def costs(self) -> np.ndarray:
        rows, width = np.bincount(self.owners).astype(float), self.reading.width
        return sum(((own + 1) * (1 + (own + 2 * rows) / (6 * width)) for own in self.lengths.values()), rows)

    def dealt(self, count: int) -> list[np.ndarray]:
        """Into so many shares: the costliest first, each to the share that has least so far."""
        costs, loads, shares = self.costs(), [(0.0, n) for n in range(count)], [list[int]() for _ in range(count)]
        for number in np.argsort(-costs, kind="stable").tolist() if count > 1 else ():
            load, share = loads[0]
            shares[share].append(number)
            heapq.heapreplace(loads, (load + costs[number], share))
        return [np.sort(np.array(own, np.int64)) for own in shares] if count > 1 else [np.arange(len(costs))]

    def passes(self, ranks: int = 1) -> list[np.ndarray]:
        """For scoring: as many for each rank."""
        tokens = len(self.owners) + sum(int(own.sum()) for own in self.lengths.values())
        return self.dealt(ranks * min(-(-tokens // (TOKENS_AT_A_TIME * ranks)), int(self.owners.max()) + 1))

    def part(self, chosen: np.ndarray) -> tuple[np.ndarray, dict[str, Events]]:
        """The rows of those sequences, and their events."""
        numbers = np.full(self.owners.max() + 1, -1)
        numbers[chosen] = np.arange(len(chosen))
        rows = np.flatnonzero(numbers[self.owners] >= 0)
        rows, found = rows[np.argsort(numbers[self.owners[rows]], kind="stable")], {}
        for name, windows in self.windows.items():
            own, lengths = windows[chosen], self.lengths[name][chosen]
            places = concat_ranges(own.stops - lengths, lengths)
            if quota := self.reading.quota_of(name):
                _within_quota(*_kinds(own, quota), lengths, places)
            found[name] = Events(
                own.log.events.take(places),
                own.log.times[places],
                lengths,
                numbers[self.owners[rows]],
                self._unseen(name)[rows],
                self.rows.timelines[name].now[rows],
            )
        return rows, found

    def _unseen(self, name: str) -> np.ndarray:
        return self.windows[name].stops[self.owners] - self.rows.timelines[name].stops


def _kinds(spans: Spans, quota: Quota) -> tuple[np.ndarray | int, ...]:
    bags = spans.log.events.bags[quota.field]
    return bags.ids, bags.offsets, spans.starts, spans.stops, quota.kinds, quota.events


@compiled
def _within_quota(
    ids: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    kinds: int,
    quota: int,
    most: np.ndarray,
    places: np.ndarray | None,
) -> np.ndarray:
    """How many events each span has, up to `most`. If that is just so many, it can fill in their `places`."""
    lengths, end = np.zeros(len(starts), np.int64), 0
    for row in range(len(starts)):
        taken, place, end = np.zeros(kinds, np.int64), stops[row] - 1, end + most[row]
        while place >= starts[row] and lengths[row] < min(most[row], kinds * quota):
            if offsets[place + 1] > offsets[place] and taken[ids[offsets[place]]] < quota:
                taken[ids[offsets[place]]] += 1
                lengths[row] += 1
                if places is not None:
                    places[end - lengths[row]] = place
            place -= 1
    return lengths


@compiled
def _digests(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    found = np.zeros(len(offsets) - 1, np.int64)
    for row in range(len(found)):
        for value in values[offsets[row] : offsets[row + 1]]:
            found[row] = mix(mix(U(found[row]) + U(1)) + U(value))
    return found
