"""Starts Ray actors, and tells whether they have come up and are still there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from features.runtime.errors import RecmillError

BUSY_SECONDS = 10
"""An actor that has not answered by then is taken to be at work."""


class Lost(Exception):
    """Its text is who."""


@contextmanager
def started(kind: type, options: Sequence[dict[str, Any]], *arguments: Any) -> Iterator[list[Any]]:
    actors = [ray.remote(kind).options(scheduling_strategy="SPREAD", **own).remote(*arguments) for own in options]
    try:
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)


def placed(references: list[Any], names: Sequence[str], seconds: float) -> list[Any]:
    if waiting := ray.wait(references, num_returns=len(references), timeout=seconds)[1]:
        free = {name: own for name, own in ray.available_resources().items() if name in ("CPU", "GPU", "memory")}
        raise RecmillError(
            f"{names[references.index(waiting[0])]} has not started after {seconds:g} s. Ray has {free or 'nothing'} "
            "free. Add machines, ask for less, or raise train.ray.wait_minutes."
        )
    require_alive(references, names)
    return list(ray.get(references))


def require_alive(references: list[Any], names: Sequence[str]) -> None:
    for reference, name in zip(references, names, strict=False):
        try:
            ray.get(ray.wait([reference], timeout=BUSY_SECONDS)[0])
        except RayError as error:  # also a kill by its memory monitor
            if getattr(error, "actor_init_failed", False):
                raise RecmillError(
                    f"{name} cannot start. Every machine needs this version of recmill: "
                    f"{str(error).strip().splitlines()[-1]}"
                ) from None
            raise Lost(name) from None
