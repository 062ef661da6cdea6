"""One rank's connection to Kafka. Partitions are assigned, so no group can drop a consumer that is busy."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from features.runtime.console import say, warn
from features.runtime.errors import JobStopped, RecmillError, did_you_mean
from trainer.config.sections.stream import RESERVED_OPTIONS, StreamSpec

Result = TypeVar("Result")
REQUEST_SECONDS, POLL_SECONDS = 3, 0.05
DISCOVERY_SECONDS = 30
SILENCE_SECONDS = 10
"""After this, a partition that gives nothing no longer holds the others back."""
SKIP = "To go on without them, add --restart --from earliest."
_SECRET = re.compile(r"password|secret|token|key|username|jaas|config|pem|assertion|principal|passphrase")
_GONE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE, KafkaError._LOG_TRUNCATION)
_REFUSED = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError._BAD_MSG, KafkaError._BAD_COMPRESSION)


@dataclass(frozen=True)
class Message:
    partition: int
    offset: int
    timestamp: int
    """Kafka's, in milliseconds, or -1."""
    value: bytes | None


@dataclass
class Standing:
    """Of a partition."""

    read: int
    """The offset that comes next."""
    end: int = 0
    at_end: bool = False
    silent: bool = False


class Topic:
    """`patience` is for the calls before reading. Reading waits for ever."""

    def __init__(self, spec: StreamSpec, name: str, patience: float, stops: Callable[[], bool] = lambda: False) -> None:
        self.name, self.brokers, self.patience, self.stops = spec.topic, ",".join(spec.brokers), patience, stops
        options = spec.client_options()
        self._secrets = sorted((own for key, own in options.items() if own and _SECRET.search(key)), key=len)[::-1]
        self._trouble, self._away, self._told = "", False, False
        self.standings: dict[int, Standing] = {}
        self._heard, self._paused, self._looked = dict[int, float](), set[int](), time.monotonic()
        # The client's own log may quote its settings.
        (unheard := logging.Logger("kafka")).addHandler(logging.NullHandler())
        usual = {"group.id": f"recmill-{name}", "client.id": "recmill", "enable.metrics.push": "false"}
        usual |= {"fetch.wait.max.ms": "100", "fetch.queue.backoff.ms": "50", "reconnect.backoff.max.ms": "3000"}
        own: dict[str, Any] = {"bootstrap.servers": self.brokers, "error_cb": self._note, "logger": unheard}
        try:
            self._consumer = Consumer(usual | options | RESERVED_OPTIONS | own)
        except (KafkaException, ValueError, TypeError) as error:
            raise RecmillError(f"stream.options: {self._plain(error.args[0])}") from None

    def close(self) -> None:
        self._consumer.close()

    def partitions(self) -> list[int]:
        found = self._retrying(lambda: self._consumer.list_topics(self.name, REQUEST_SECONDS)).topics[self.name]
        if found.error and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            known = self._retrying(lambda: self._consumer.list_topics(timeout=REQUEST_SECONDS)).topics
            hint = did_you_mean(self.name, [name for name, own in known.items() if own.partitions], "topics")
            raise RecmillError(f'stream.topic: Kafka at {self.brokers} has no topic "{self.name}". {hint}')
        if not found.partitions:
            raise RecmillError(f"stream.topic: Kafka does not give {self.name}: {self._plain(found.error)}")
        return sorted(found.partitions)

    def span(self, partition: int) -> range:
        """The offsets that it still has."""
        asked = TopicPartition(self.name, partition)
        return range(*self._retrying(lambda: self._consumer.get_watermark_offsets(asked, REQUEST_SECONDS)))

    def offset_at(self, partition: int, milliseconds: int) -> int:
        """Of the first message of that timestamp or later, or else the end."""
        span, asked = self.span(partition), [TopicPartition(self.name, partition, max(0, milliseconds))]
        (found,) = self._retrying(lambda: self._consumer.offsets_for_times(asked, REQUEST_SECONDS))
        if found.offset >= 0:
            return int(found.offset)
        # A broker without an index of times also says that there is none. So that is checked, by halving.
        low, high, probe = span.start, span.stop, span.stop - 1
        while low < high:
            timestamp = self._timestamp(partition, probe)
            low, high = (probe + 1, high) if timestamp is None or timestamp < milliseconds else (low, probe)
            probe = low if low == span.start else (low + high) // 2
        return low

    def assign(self, offsets: Mapping[int, int]) -> None:
        """Adds partitions to those that it reads."""
        if offsets:
            self._consumer.incremental_assign([TopicPartition(self.name, *each) for each in offsets.items()])
        self.standings |= {partition: Standing(offset) for partition, offset in offsets.items()}
        self._heard |= dict.fromkeys(offsets, time.monotonic())

    def added_partitions(self) -> list[int]:
        """Now and then, all that the topic has."""
        if time.monotonic() < self._looked + DISCOVERY_SECONDS:
            return []
        self._looked = time.monotonic()
        try:
            found = self._consumer.list_topics(self.name, 1).topics[self.name]
        except KafkaException:
            return []
        self._away &= not found.partitions
        return list(found.partitions)

    def hold(self, partitions: set[int]) -> None:
        """Fetches nothing for these, until they are left out of a later call."""
        for own, call in ((partitions - self._paused, "pause"), (self._paused - partitions, "resume")):
            if own:
                getattr(self._consumer, call)([TopicPartition(self.name, each) for each in own])
                self._heard |= dict.fromkeys(own, time.monotonic())
        self._paused = partitions

    def poll(self, most: int) -> list[Message]:
        came, messages = self._consumer.consume(most, POLL_SECONDS), []
        for own in came:
            partition, offset, error = own.partition(), own.offset(), own.error()
            if error and error.code() != KafkaError._PARTITION_EOF:
                self._failed(error, partition, offset)
                continue
            assert partition is not None and offset is not None
            standing = self.standings[partition]
            if offset >= standing.read:  # the end of a partition has the offset that comes next
                standing.read, standing.at_end = offset + (not error), bool(error)
                if not error:
                    messages.append(Message(partition, offset, own.timestamp()[1], own.value()))
        self._take_stock({own.partition for own in messages}, len(came) < most)
        return messages

    def _take_stock(self, heard: set[int], drained: bool) -> None:
        now = time.monotonic()
        self._heard |= dict.fromkeys(heard, now)
        for partition, own in self.standings.items():
            end = self._consumer.get_watermark_offsets(TopicPartition(self.name, partition), cached=True)[1]
            own.end, own.at_end = max(end, own.read), own.at_end and end <= own.read
            quiet = now > self._heard[partition] + SILENCE_SECONDS and partition not in self._paused
            own.silent = quiet and (drained or own.silent)
        self._away &= not heard
        if self._away and not self._told:
            warn(f"Kafka at {self.brokers} does not answer: {self._trouble}. The stream waits, and tries again.")
        elif self._told and not self._away:
            say("Kafka is back.")
        self._told = self._away

    def _failed(self, error: KafkaError, partition: int | None, offset: int | None) -> None:
        if error.code() in _GONE:
            raise RecmillError(
                f"Kafka no longer has offset {offset} of {self.name}, partition {partition}: it expired before it was "
                f"read, or the log was cut. So events have been lost. {SKIP}"
            )
        if error.fatal() or error.code() in _REFUSED:
            raise RecmillError(f"Cannot read {self.name}, partition {partition}, at {offset}: {self._plain(error)}")
        self._note(error)

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._trouble = self._plain(error)
        self._away |= error.code() != KafkaError._TRANSPORT  # brokers close idle connections all the time

    def _timestamp(self, partition: int, offset: int) -> int | None:
        """Of the first message from there on."""

        def read() -> int | None:
            self._consumer.incremental_assign([place := TopicPartition(self.name, partition, offset)])
            try:
                own = self._consumer.poll(REQUEST_SECONDS)
            finally:
                self._consumer.incremental_unassign([place])
            if own is None or ((error := own.error()) and error.code() != KafkaError._PARTITION_EOF):
                if own is not None and error:
                    self._failed(error, partition, offset)
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            return None if error else int(own.timestamp()[1])

        return self._retrying(read)

    def _retrying(self, call: Callable[[], Result]) -> Result:
        deadline, warned = time.monotonic() + self.patience, False
        while True:
            try:
                found, self._away = call(), False
                return found
            except KafkaException as error:
                self._consumer.poll(0.2)  # hears the cause
                cause = self._trouble or self._plain(error.args[0])
            if self.stops():
                raise JobStopped(f"Stopped while waiting for Kafka at {self.brokers}.")
            if time.monotonic() > deadline:
                raise RecmillError(
                    f"Kafka at {self.brokers} has not answered for {self.patience:g} s (stream.connect_seconds): "
                    f"{cause}.\nCheck stream.brokers and stream.options."
                )
            if not warned:
                warned = True
                warn(f"Kafka at {self.brokers} does not answer. Trying again.")

    def _plain(self, error: object) -> str:
        text = error.str() if isinstance(error, KafkaError) else str(error)
        for secret in self._secrets:
            text = text.replace(secret, "(hidden)")
        return text.rstrip(".")
