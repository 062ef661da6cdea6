"""The ranks share the partitions, and hand each other what they have decoded. Every rank makes the same calls."""

import time
from collections.abc import Mapping

from trainer.distributed.ranks import Ranks
from trainer.stream.dead_letter import Reject
from trainer.stream.kafka import Topic
from trainer.stream.merging import Chunk, Merger, parcels_of
from trainer.stream.messages import Decoder

POLL_MESSAGES = 4096
QUEUED_ROWS = 100_000
"""Of one partition that is ahead of the others in time, beyond a chunk. Then it is not fetched for a while."""


class Feed:
    def __init__(self, topic: Topic, decoder: Decoder, offsets: Mapping[int, int], ranks: Ranks) -> None:
        self.topic, self.decoder, self.ranks, self.merger = topic, decoder, ranks, Merger(offsets)
        topic.assign({partition: offset for partition, offset in offsets.items() if self._is_ours(partition)})
        self._given_at, self._held = ranks.all_gather(time.monotonic())[0], set[int]()

    def next(self, rows: int, wait_seconds: float, hurried: bool) -> Chunk | None:
        """That many rows, or after the wait fewer. If `hurried`, it does not wait once Kafka has no more."""
        if chunk := self.merger.take(rows, False):
            return chunk
        now = self._read(rows)
        late = now >= self._given_at + wait_seconds or (hurried and self.merger.at_end)
        if chunk := self.merger.take(rows, late):
            self._given_at = now
        return chunk

    def _read(self, rows: int) -> float:
        """Never waits long, so an idle rank holds up no other. Gives the first rank's clock."""
        topic, merger, rejects = self.topic, self.merger, list[Reject]()
        added = (each for each in topic.added_partitions() if self._is_ours(each) and each not in topic.standings)
        topic.assign(dict.fromkeys(added, 0))
        most = {own: rows + QUEUED_ROWS // (1 + (own in self._held)) for own in topic.standings if own in merger.queues}
        self._held = {partition for partition, limit in most.items() if merger.queued(partition) > limit}
        topic.hold(self._held)
        messages = topic.poll(POLL_MESSAGES)
        tables = self.decoder.decode(messages, rejects)
        parcels = parcels_of([(own.partition, own.offset) for own in messages], tables, rejects)
        reports = self.ranks.all_gather((parcels, topic.standings, time.monotonic()))
        for theirs, standings, _ in reports:
            merger.add(theirs, standings)
        return reports[0][2]

    def _is_ours(self, partition: int) -> bool:
        return partition % self.ranks.count == self.ranks.rank
