"""The order in which the messages of several partitions are merged."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from trainer.stream.reading.kafka import PartitionStatus
from trainer.stream.reading.merging import PartitionMerger, split_by_partition


def fetched(partition, times, first_offset=0):
    """Consecutive messages of one row each, as `PartitionMerger.add` takes them."""
    offsets = range(first_offset, first_offset + len(times))
    table = pa.table({"__partition": [partition] * len(times), "__offset": offsets, "__time": times})
    return split_by_partition([(partition, offset) for offset in offsets], [table] if times else [], [])


@given(st.lists(st.lists(st.integers(0, 30), max_size=20), min_size=1, max_size=4), st.randoms(), st.integers(1, 9))
def test_messages_come_once_each_and_by_time_however_they_arrive(unsorted_logs, random, chunk_rows):
    logs = dict(enumerate(map(sorted, unsorted_logs)))
    expected = sorted((time, partition, offset) for partition, log in logs.items() for offset, time in enumerate(log))
    next_offsets, taken = dict.fromkeys(logs, 0), []
    merger = PartitionMerger(next_offsets)
    while len(taken) < len(expected):
        partition = random.randrange(len(logs))
        first_offset = next_offsets[partition]
        times = logs[partition][first_offset : first_offset + random.randint(1, 5)]
        next_offsets[partition] += len(times)
        statuses = {
            index: PartitionStatus(next_offsets[index], len(log), at_end=next_offsets[index] == len(log))
            for index, log in logs.items()
        }
        merger.add(fetched(partition, times, first_offset), statuses)
        while chunk := merger.take(chunk_rows, or_fewer=merger.at_end):
            taken += sorted((row["__time"], row["__partition"], row["__offset"]) for row in chunk.tables[0].to_pylist())
            taken_partitions = [partition for _, partition, _ in taken]
            assert merger.offsets == {index: taken_partitions.count(index) for index in logs}
        if random.random() < 0.05:  # so that an example which never picks some partition ends too
            break
    assert taken == expected[: len(taken)]


def test_a_partition_without_messages_holds_the_others_back_only_until_it_is_silent():
    merger = PartitionMerger({0: 0, 1: 0})
    merger.add(fetched(0, [5]), {0: PartitionStatus(1, 1, at_end=True), 1: PartitionStatus(0, 9)})
    assert merger.take(8, or_fewer=True) is None
    merger.add({}, {1: PartitionStatus(0, 9, silent=True)})
    assert merger.take(8, or_fewer=True).message_count == 1
    assert (merger.offsets, merger.lag) == ({0: 1, 1: 0}, 9)


def test_a_message_from_the_future_does_not_hold_its_partition_back():
    merger = PartitionMerger({0: 0, 1: 0})
    for partition, times in enumerate(([10**6, *range(1, 200)], list(range(200)))):
        merger.add(fetched(partition, times), {partition: PartitionStatus(200, 200, at_end=True)})
    merger.take(200, or_fewer=False)
    assert merger.offsets == {0: 100, 1: 100}
