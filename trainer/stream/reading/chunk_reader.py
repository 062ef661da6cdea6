"""Reads chunks on all ranks: each fetches and decodes its share of the partitions, and they all-gather the rows."""

import time
from collections.abc import Mapping

from trainer.distributed.ranks import Ranks
from trainer.stream.dead_letter.isolation import Reject
from trainer.stream.reading.decoding import MessageDecoder
from trainer.stream.reading.kafka import TopicConsumer
from trainer.stream.reading.merging import Chunk, PartitionMerger, split_by_partition

POLL_MESSAGES = 4096
MAX_QUEUED_ROWS = 100_000
"""A partition is paused when it has queued this many rows beyond a chunk, and resumed at half as many."""


class ChunkReader:
    """Reads the topic from `offsets`. Every rank must make the same calls, and gets the same chunks."""

    def __init__(
        self, consumer: TopicConsumer, decoder: MessageDecoder, offsets: Mapping[int, int], ranks: Ranks
    ) -> None:
        self.consumer, self.decoder, self.ranks = consumer, decoder, ranks
        self.merger = PartitionMerger(offsets)
        consumer.assign({partition: offset for partition, offset in offsets.items() if self._is_local(partition)})
        self._last_chunk_at = ranks.all_gather(time.monotonic())[0]
        self._paused: set[int] = set()

    def next_chunk(self, rows: int, wait_seconds: float, flush_at_end: bool) -> Chunk | None:
        """Returns a chunk of `rows` rows, or None if none is ready. It never blocks for long.

        A smaller chunk comes `wait_seconds` after the last one, or with `flush_at_end` as soon as Kafka has no more.
        """
        if chunk := self.merger.take(rows, or_fewer=False):
            return chunk
        self._update_assignment(rows)
        now = self._fetch()
        flush = now >= self._last_chunk_at + wait_seconds or (flush_at_end and self.merger.at_end)
        if chunk := self.merger.take(rows, or_fewer=flush):
            self._last_chunk_at = now
        return chunk

    def _update_assignment(self, chunk_rows: int) -> None:
        """Assigns partitions that were added to the topic, and pauses those that are far ahead in event time."""
        consumer = self.consumer
        local_partitions = filter(self._is_local, consumer.discover_partitions())
        consumer.assign({partition: 0 for partition in local_partitions if partition not in consumer.statuses})
        paused = set()
        for partition in consumer.statuses.keys() & self.merger.queues.keys():
            limit = MAX_QUEUED_ROWS // 2 if partition in self._paused else MAX_QUEUED_ROWS
            if self.merger.queued_rows(partition) > chunk_rows + limit:
                paused.add(partition)
        self._paused = paused
        consumer.set_paused(paused)

    def _fetch(self) -> float:
        """Polls once, and queues every rank's messages. Returns rank 0's clock, so that all ranks time out alike."""
        rejects: list[Reject] = []
        messages = self.consumer.poll(POLL_MESSAGES)
        tables = self.decoder.decode(messages, rejects)
        queues = split_by_partition([(message.partition, message.offset) for message in messages], tables, rejects)
        clocks = []
        for rank_queues, statuses, clock in self.ranks.all_gather((queues, self.consumer.statuses, time.monotonic())):
            self.merger.add(rank_queues, statuses)
            clocks.append(clock)
        return clocks[0]

    def _is_local(self, partition: int) -> bool:
        return partition % self.ranks.count == self.ranks.rank
