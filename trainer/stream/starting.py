"""The offsets from which a stream reads."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from features.columns.column import Column
from features.columns.times import parse_event_times, to_datetime
from features.runtime.console import warn
from features.runtime.errors import RecmillError
from trainer.stream.kafka import SKIP, Topic


@dataclass(frozen=True)
class Start:
    """`model` is the end of the daily model's data."""

    kind: str
    time: int = 0
    offsets: Mapping[int, int] = field(default_factory=dict)
    lenient: bool = False
    """Whether messages from that time on may have expired."""

    @classmethod
    def parse(cls, text: str, zone: str) -> "Start":
        if text in ("model", "earliest", "latest"):
            return cls(text)
        if re.fullmatch(r"\d+[:=]\d+(, ?\d+[:=]\d+)*", text):
            pairs = re.findall(r"(\d+)[:=](\d+)", text)
            if len(offsets := {int(partition): int(offset) for partition, offset in pairs}) == len(pairs):
                return cls("offsets", offsets=offsets)
        try:
            if (time := parse_event_times(Column("", pa.array([text])), zone).cast(pa.int64())[0].as_py()) and len(
                text
            ) > 7:
                return cls("time", time)
        except RecmillError:
            pass
        raise RecmillError(
            f'--from "{text}": expected model, earliest, latest, a time such as 2025-03-17T08:00, or an offset for '
            "each partition such as 0:1200,1:980."
        )


def first_offsets(topic: Topic, start: Start, since: int) -> dict[int, int]:
    partitions = topic.partitions()
    if start.kind == "offsets":
        if set(start.offsets) != set(partitions):
            raise RecmillError(f"--from: give an offset for each partition of {topic.name}, 0 to {partitions[-1]}.")
        return checked_offsets(topic, start.offsets)
    if start.kind == "latest":
        return {partition: topic.span(partition).stop for partition in partitions}
    if start.kind == "earliest":
        return {partition: topic.span(partition).start for partition in partitions}
    time = start.time if start.kind == "time" else since
    offsets = {partition: topic.offset_at(partition, time // 1000) for partition in partitions}
    for partition, offset in offsets.items():
        if 0 < offset <= topic.span(partition).start:  # no older message is left to show that none is missing
            problem = (
                f"{topic.name}, partition {partition}, no longer reaches back to {to_datetime(time):%Y-%m-%d %H:%M} UTC"
                f"{', where the data of the daily model ends' * (start.kind == 'model')}: its messages before offset "
                f"{offset:,} have expired."
            )
            if not start.lenient:
                raise RecmillError(f"{problem} {SKIP}")
            warn(problem)
    return offsets


def checked_offsets(topic: Topic, wanted: Mapping[int, int]) -> dict[int, int]:
    """A partition that has been added since is read from its first message."""
    partitions = topic.partitions()
    offsets = dict.fromkeys(partitions, 0) | dict(wanted)
    if gone := offsets.keys() - partitions:
        raise RecmillError(f"{topic.name} has no partition {min(gone)}. If it was made anew, add --restart.")
    for partition, offset in offsets.items():
        if offset < (span := topic.span(partition)).start:
            raise RecmillError(
                f"Offsets {offset:,} to {span.start - 1:,} of {topic.name}, partition {partition}, have expired "
                f"unread. {SKIP}"
            )
        if offset > span.stop:
            raise RecmillError(
                f"Partition {partition} of {topic.name} ends at offset {span.stop:,}, before {offset:,}. If the topic "
                "was made anew, add --restart."
            )
    return offsets
