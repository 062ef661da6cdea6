"""Starts Ray actors, and tells whether they have come up and are still there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from features.runtime.errors import RecmillError

BUSY_SECONDS = 10
"""An actor that has neither answered nor failed after this long counts as alive but busy."""


class ActorLost(Exception):
    """An actor's process has died. The message is the actor's name, such as "Server 0"."""


@contextmanager
def start_actors(actor_class: type, options_by_actor: Sequence[dict[str, Any]], *arguments: Any) -> Iterator[list[Any]]:
    """Starts an actor for each dict of Ray options, spread over the machines. They are killed when the block ends."""
    actors = [
        ray.remote(actor_class).options(scheduling_strategy="SPREAD", **options).remote(*arguments)
        for options in options_by_actor
    ]
    try:
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)


def wait_until_started(calls: list[Any], names: Sequence[str], seconds: float) -> list[Any]:
    """Returns the results of a first call to each named actor. Raises if one has not answered within `seconds`."""
    _, waiting = ray.wait(calls, num_returns=len(calls), timeout=seconds)
    if waiting:
        free = {name: amount for name, amount in ray.available_resources().items() if name in ("CPU", "GPU", "memory")}
        raise RecmillError(
            f"{names[calls.index(waiting[0])]} has not started after {seconds:g} s. Ray has {free or 'nothing'} "
            "free. Add machines, ask for less, or raise train.ray.wait_minutes."
        )
    require_alive(calls, names)
    return list(ray.get(calls))


def require_alive(calls: list[Any], names: Sequence[str]) -> None:
    """Raises if a call to one of the named actors shows that it could not start, or has died."""
    for call, name in zip(calls, names, strict=False):
        try:
            ray.get(ray.wait([call], timeout=BUSY_SECONDS)[0])
        except RayError as error:  # this includes a kill by Ray's memory monitor
            if getattr(error, "actor_init_failed", False):
                raise RecmillError(
                    f"{name} cannot start. Every machine needs this version of recmill: "
                    f"{str(error).strip().splitlines()[-1]}"
                ) from None
            raise ActorLost(name) from None
