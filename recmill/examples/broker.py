"""A stand-in for Kafka on 127.0.0.1: librdkafka's mock cluster, which speaks the real protocol to any process.

It lives in this process, and keeps only the newest 5 MB of each partition.
"""

import ctypes
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import confluent_kafka

_POINTER = ctypes.c_void_p
_TEXT = ctypes.c_char_p
_INT = ctypes.c_int
# librdkafka's functions, without their `rd_kafka_` prefix: the return type, then the argument types.
_C_SIGNATURES = {
    "conf_new": (_POINTER,),
    "conf_set": (_INT, _POINTER, _TEXT, _TEXT, _TEXT, ctypes.c_size_t),
    "new": (_POINTER, _INT, _POINTER, _TEXT, ctypes.c_size_t),
    "destroy": (None, _POINTER),
    "mock_cluster_new": (_POINTER, _POINTER, _INT),
    "mock_cluster_destroy": (None, _POINTER),
    "mock_cluster_bootstraps": (_TEXT, _POINTER),
    "mock_topic_create": (_INT, _POINTER, _TEXT, _INT, _INT),
    "mock_broker_set_down": (_INT, _POINTER, _INT),
    "mock_broker_set_up": (_INT, _POINTER, _INT),
}


class Broker:
    """A mock Kafka broker with one topic. Clients connect to `address` until the `with` block ends."""

    def __init__(self, topic: str = "events", partitions: int = 4) -> None:
        # confluent-kafka has no Python names for the cluster's controls, so they are found through its extension.
        library = ctypes.CDLL(str(Path(confluent_kafka.cimpl.__file__)))
        self._functions = {name: getattr(library, f"rd_kafka_{name}") for name in _C_SIGNATURES}
        for name, (return_type, *argument_types) in _C_SIGNATURES.items():
            self._functions[name].restype = return_type
            self._functions[name].argtypes = argument_types
        settings = self._functions["conf_new"]()
        self._functions["conf_set"](settings, b"log_level", b"0", None, 0)
        self._handle = self._functions["new"](0, settings, None, 0)
        self._cluster = self._functions["mock_cluster_new"](self._handle, 1)
        self._functions["mock_topic_create"](self._cluster, topic.encode(), partitions, 1)
        self.topic = topic
        self.address = self._functions["mock_cluster_bootstraps"](self._cluster).decode()
        self._producer = confluent_kafka.Producer(
            {"bootstrap.servers": self.address, "log_level": 0, "max.in.flight": 1, "queue.buffering.max.messages": 0}
        )

    def send(self, messages: Iterable[tuple[int, bytes | None]], timestamp: int = 0) -> None:
        """Produces (partition, value) pairs and waits for them. `timestamp` is in milliseconds; 0 means now."""
        for partition, message in messages:
            self._producer.produce(self.topic, message, partition=partition, timestamp=timestamp)
        if self._producer.flush(60):
            raise TimeoutError("The mock broker does not take messages.")

    def set_reachable(self, reachable: bool) -> None:
        """Takes the broker down, or brings it back."""
        self._functions["mock_broker_set_up" if reachable else "mock_broker_set_down"](self._cluster, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._producer.close()
        self._functions["mock_cluster_destroy"](self._cluster)
        self._functions["destroy"](self._handle)
