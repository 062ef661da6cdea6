"""Merges the partitions' messages by event time into chunks, which are the same on every rank.

A partition's messages stay in the order of their offsets, so one offset says exactly which have been consumed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from features.columns.arrays import split_by_group
from features.store.manifest import TIME_COLUMN
from trainer.stream.dead_letter.isolation import OFFSET, PARTITION, Reject, concat_by_schema
from trainer.stream.reading.kafka import PartitionStatus

MESSAGE_INFO = np.dtype([("offset", np.int64), ("time", np.int64), ("rows", np.int64)])
"""A message's offset, its latest event time (`NO_TIME` if it has no rows), and its number of rows."""
NO_TIME = np.iinfo(np.int64).min
LOOKAHEAD = 32
"""A message's time is compared with the median of this many later ones, to tell whether its clock was wrong."""


@dataclass
class MessageQueue:
    """Decoded messages of one partition. `messages`, each table and `rejects` are in the order of offsets."""

    messages: np.ndarray = field(default_factory=lambda: np.empty(0, MESSAGE_INFO))
    tables: list[pa.Table] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)

    def extend(self, later: "MessageQueue") -> None:
        """Appends the messages that follow these."""
        self.messages = np.concatenate([self.messages, later.messages])
        self.tables += later.tables
        self.rejects += later.rejects

    def pop(self, count: int) -> "MessageQueue":
        """Removes the first `count` messages with their rows and rejects, and returns them."""
        stop = self.messages["offset"][count - 1] + 1
        cuts = [int(np.searchsorted(table[OFFSET].to_numpy(), stop)) for table in self.tables]
        tables = [table[:cut] for table, cut in zip(self.tables, cuts, strict=True) if cut]
        head = MessageQueue(self.messages[:count], tables, [reject for reject in self.rejects if reject.offset < stop])
        self.tables = [table[cut:] for table, cut in zip(self.tables, cuts, strict=True) if cut < len(table)]
        self.messages, self.rejects = self.messages[count:], self.rejects[len(head.rejects) :]
        return head


def split_by_partition(
    positions: Sequence[tuple[int, int]], tables: list[pa.Table], rejects: list[Reject]
) -> dict[int, MessageQueue]:
    """Sorts decoded rows and rejects into a queue for each partition.

    `positions` has the partition and offset of every message, including those that gave no rows.
    """
    queues: dict[int, MessageQueue] = {}
    all_partitions, all_offsets = np.array(positions, np.int64).reshape(-1, 2).T
    for partition, offsets in split_by_group(all_offsets, all_partitions):
        messages = np.zeros(len(offsets), MESSAGE_INFO)
        messages["offset"], messages["time"] = offsets, NO_TIME
        partition_rejects = sorted(reject for reject in rejects if reject.partition == partition)
        queues[int(partition)] = MessageQueue(messages, [], partition_rejects)
    for table in tables:
        offsets, times = table[OFFSET].to_numpy(), table[TIME_COLUMN].to_numpy()
        order = np.argsort(offsets, kind="stable")
        for partition, rows in split_by_group(order, table[PARTITION].to_numpy()[order]):
            queue = queues[int(partition)]
            queue.tables.append(table.take(rows))
            message_of_row = np.searchsorted(queue.messages["offset"], offsets[rows])
            np.add.at(queue.messages["rows"], message_of_row, 1)
            np.maximum.at(queue.messages["time"], message_of_row, times[rows])
    return queues


def _merge_keys(times: np.ndarray) -> np.ndarray:
    """Turns the times of one partition's messages into non-decreasing sort keys.

    A late message gets the key of the one before it. Each time is first capped at the median of the next block of
    `LOOKAHEAD` messages, so that a message from the future does not hold its partition back.
    """
    keys, timed = times.copy(), np.flatnonzero(times != NO_TIME)
    if len(timed):
        blocks = np.pad(times[timed], (0, -len(timed) % LOOKAHEAD + LOOKAHEAD), "edge").reshape(-1, LOOKAHEAD)
        next_medians = np.sort(blocks[1:])[:, LOOKAHEAD // 2]
        keys[timed] = np.minimum(times[timed], next_medians.repeat(LOOKAHEAD)[: len(timed)])
    return np.maximum.accumulate(keys)


@dataclass(frozen=True)
class Chunk:
    """Whole messages that are processed together: their raw rows, in a table for each schema, and their rejects."""

    tables: list[pa.Table]
    rejects: list[Reject]
    message_count: int


class PartitionMerger:
    """Queues the messages of all partitions, starting at `offsets`, and hands them out in order of event time."""

    def __init__(self, offsets: Mapping[int, int]) -> None:
        self.queues = {partition: MessageQueue() for partition in offsets}
        self.statuses = {partition: PartitionStatus(offset) for partition, offset in offsets.items()}

    def add(self, fetched: Mapping[int, MessageQueue], statuses: Mapping[int, PartitionStatus]) -> None:
        """Queues what one rank has fetched, and records the statuses of that rank's partitions."""
        self.statuses |= statuses
        for partition in statuses:
            queue = self.queues.setdefault(partition, MessageQueue())
            if partition in fetched:
                queue.extend(fetched[partition])

    @property
    def offsets(self) -> dict[int, int]:
        """For each partition, the offset of the first message that has not been taken."""
        return {
            partition: int(queue.messages["offset"][0]) if len(queue.messages) else self.statuses[partition].next_offset
            for partition, queue in sorted(self.queues.items())
        }

    @property
    def lag(self) -> int:
        """How many of the topic's messages have not been taken."""
        return sum(max(0, self.statuses[partition].end_offset - offset) for partition, offset in self.offsets.items())

    @property
    def at_end(self) -> bool:
        """Whether every message that Kafka has was fetched."""
        return all(status.at_end for status in self.statuses.values())

    def queued_rows(self, partition: int) -> int:
        """Returns the size of a partition's queue. A message without rows counts as one row."""
        return int(self.queues[partition].messages["rows"].clip(1).sum())

    def take(self, rows: int, or_fewer: bool) -> Chunk | None:
        """Removes and returns the earliest messages that add up to `rows` rows, or None if too few are ready.

        A message is ready when no partition can still bring an earlier one, other than those at their end or silent.
        """
        partitions = sorted(self.queues)
        queues = [self.queues[partition] for partition in partitions]
        heads = [queue.messages[:rows] for queue in queues]
        head_sizes = [len(head) for head in heads]
        if not any(head_sizes):
            return None
        keys = np.concatenate([_merge_keys(queue.messages["time"][: rows + 2 * LOOKAHEAD])[:rows] for queue in queues])
        order = np.argsort(keys, kind="stable")
        place_in_order = np.argsort(order)

        ready = len(keys)
        for partition, size, stop in zip(partitions, head_sizes, np.cumsum(head_sizes), strict=True):
            if not (self.statuses[partition].at_end or self.statuses[partition].silent):
                ready = min(ready, place_in_order[stop - 1] + 1 if size else 0)
        cumulative_rows = np.concatenate([head["rows"] for head in heads])[order[:ready]].clip(1).cumsum()
        if not ready or (cumulative_rows[-1] < rows and not or_fewer):
            return None

        chosen = order[: min(ready, np.searchsorted(cumulative_rows, rows) + 1)]
        queue_of_message = np.repeat(np.arange(len(queues)), head_sizes)
        counts = np.bincount(queue_of_message[chosen], minlength=len(queues))
        popped = [queue.pop(count) for queue, count in zip(queues, counts, strict=True) if count]
        tables = concat_by_schema([table for queue in popped for table in queue.tables])
        return Chunk(tables, [reject for queue in popped for reject in queue.rejects], len(chosen))
