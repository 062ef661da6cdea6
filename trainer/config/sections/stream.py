"""The `stream:` section: the Kafka topic to train from, and how often to save and publish."""

import os
import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, SecretStr, field_validator

from features.runtime.errors import RecmillError
from features.runtime.sections import Names, PathOrUri, Section

RESERVED_OPTIONS = {"enable.auto.commit": "false", "enable.partition.eof": "true", "auto.offset.reset": "error"}
"""Options of the Kafka client that recmill sets, because training on each event exactly once depends on them."""


def _flatten(options: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields dotted keys with text values. Kafka's keys have dots, which --set takes for nesting."""
    for key, value in options.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, str | int):
            yield f"{prefix}{key}", str(value).lower() if isinstance(value, bool) else str(value)
        else:
            raise ValueError(f"{prefix}{key} must be text, a whole number, true or false. Put it in quotes.")


class StreamCheckpoints(Section):
    """How often the stream saves, in steps or in minutes of event time."""

    every_steps: int | None = Field(None, gt=0)
    every_event_minutes: float | None = Field(10, gt=0)


class StreamSpec(Section):
    """The `stream:` section."""

    brokers: Names = Field(min_length=1)
    topic: str = Field(pattern=r"^[\w.-]+$")
    format: Literal["json", "arrow"] = "json"
    options: dict[str, SecretStr] = Field({})
    start: Literal["model", "earliest", "latest"] = "model"
    folder: PathOrUri | None = None
    checkpoint: StreamCheckpoints = StreamCheckpoints()

    wait_seconds: float = Field(2, gt=0)
    connect_seconds: float = Field(30, gt=0)
    lateness_minutes: float = Field(60, gt=0, le=2880)

    publish_seconds: float = Field(15, gt=0)
    whole_every: int = Field(40, gt=0)
    gate_rows: int = Field(20_000, gt=0)
    judge_after: int = Field(1_000, ge=0)

    @field_validator("options", mode="before")
    @classmethod
    def _flatten_options(cls, value: Any) -> Any:
        """Checks the options by hand, since pydantic's messages would quote values that may be secrets."""
        if not isinstance(value, dict):
            raise ValueError("expected keys and values, such as {security.protocol: SASL_SSL}.")
        options = dict(_flatten(value))
        if reserved := options.keys() & {*RESERVED_OPTIONS, "bootstrap.servers", "metadata.broker.list"}:
            raise ValueError(f"{min(reserved)} is set by recmill. Leave it out.")
        return options

    def client_options(self) -> dict[str, str]:
        """Returns the options for the Kafka client, with each ${NAME} taken from the environment."""

        def expand_variables(key: str, value: str) -> str:
            for name in re.findall(r"\$\{(\w+)\}", value):
                if name not in os.environ:
                    raise RecmillError(f"stream.options.{key} needs the environment variable {name}, which is not set.")
            return re.sub(r"\$\{(\w+)\}", lambda match: os.environ[match[1]], value)

        return {key: expand_variables(key, value.get_secret_value()) for key, value in self.options.items()}
