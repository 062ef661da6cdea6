"""Keeps the served model in step with an alias, and with the newest state that has been added to it."""

import gc
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from features.console import say, warn
from features.errors import RecmillError
from trainer.examples import Bags, Examples
from trainer.models.base import input_names
from trainer.serving.devices import Devices
from trainer.serving.id_counts import IdCounts
from trainer.serving.scorer import Scorer
from trainer.serving.shortcut import Shortcut
from trainer.tracking.registry import connected, load_scorer, plain

PATIENCE, LONGEST_PAUSE = 10, 300


@dataclass(frozen=True)
class Served:
    scorer: Scorer
    shortcut: Shortcut
    uri: str
    version: int | None

    @property
    def state(self) -> str:
        """The day that its side tables and point-in-time state are of."""
        return str(self.scorer.inputs.past.clock.day)

    def __str__(self) -> str:
        inputs = self.scorer.inputs
        return f"{self.uri}{f', with the state of {self.state}' * bool(inputs.sides or inputs.past.events)}"


class Follower:
    """A request takes `current` once, so it sees one model throughout. The next is whole before it takes its place."""

    def __init__(self, uri: str, tracking_uri: str | None, devices: Devices | None, poll_seconds: float) -> None:
        self.uri, self.tracking_uri, self.devices, self.poll_seconds = uri, tracking_uri, devices, poll_seconds
        self._problem: str | None = None
        self._asked_at: float | None = None
        self.failures, self._stop = 0, threading.Event()
        self._failed, self._pause, self._retry_at = ("", ""), 0.0, 0.0
        self._alias = re.fullmatch(r"models:/([^/@]+)@([^/]+)/?", uri)
        if self._alias:
            with connected(tracking_uri) as self._client:
                first = self._wanted()
        self.current = self._loaded(first if self._alias else uri)

    @property
    def problem(self) -> str | None:
        """Why the model may not be the one that it should be."""
        silent = (asked_at := self._asked_at) and time.monotonic() > asked_at + PATIENCE
        return f"cannot follow {self.uri}: there is no answer." if silent else self._problem

    def start(self) -> None:
        threading.Thread(target=self._follow, name="follower", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _follow(self) -> None:
        replaced = False
        while not self._stop.wait(self.poll_seconds):
            if replaced:  # by now its last requests are done
                gc.collect()
            replaced = self.poll()

    def poll(self) -> bool:
        """Whether it changed the model."""
        current, attempt, self._asked_at = self.current, None, time.monotonic()
        try:
            uri, own = self._wanted(), current.scorer.state
            state = "".join(current.scorer.export.states()[-1:]) if uri == current.uri else ""
            self._asked_at = None
            if uri == current.uri and state in ("", own and own.name):
                self._problem = None
                return False
            if (attempt := (uri, state)) == self._failed and time.monotonic() < self._retry_at:
                return False
            if state:
                scorer = current.scorer.with_state(current.scorer.export.state(state))
                self.current = Served(*_ready(scorer), uri, current.version)
            else:
                self.current = self._loaded(uri)
        except Exception as error:  # whatever is wrong with the next model, this one goes on serving
            problem = f"cannot load {attempt[0]}" if attempt else f"cannot follow {self.uri}"
            problem = f"{problem}: {plain(error)}"
            if problem != self._problem:
                warn(f"{problem} Still serving {current}.")
            self._problem, self._asked_at, self.failures = problem, None, self.failures + 1
            if attempt:
                self._pause = min(2 * self._pause, LONGEST_PAUSE) if attempt == self._failed else self.poll_seconds
                self._failed, self._retry_at = attempt, time.monotonic() + self._pause
            return False
        self._problem = None
        say(f"Now serving {self.current}.")
        return True

    def _wanted(self) -> str:
        if not self._alias:
            return self.uri
        return f"models:/{self._alias[1]}/{self._client.get_model_version_by_alias(*self._alias.groups()).version}"

    def _loaded(self, uri: str) -> Served:
        scorer, version = load_scorer(uri, self.tracking_uri, self.devices), re.fullmatch(r"models:/[^/]+/(\d+)/?", uri)
        if scorer.warning:
            warn(scorer.warning)
        return Served(*_ready(scorer), uri, int(version[1]) if version else None)


def _ready(scorer: Scorer) -> tuple[Scorer, Shortcut]:
    """Raises if it cannot score. This also does all that is done on first use, which a request would wait for."""
    counted, scorer.ids = scorer.ids, IdCounts(scorer.features)  # these trials do not count
    fields, numbers = input_names(scorer.features)
    first_row = Bags(np.zeros(1, np.int64), np.arange(2))
    if not np.isfinite(
        scorer.logits(Examples(dict.fromkeys(fields, first_row), np.zeros((1, len(numbers)), np.float32)))
    ):
        raise RecmillError("It gives no finite score.")
    shortcut = Shortcut(scorer.inputs, scorer.maps)
    for value in (None, "1"):
        row = {name: [value] for name in scorer.inputs.needs()}
        with suppress(RecmillError):  # a feature may well refuse such a row
            shortcut.examples(row, 1, {})
        with suppress(RecmillError):
            scorer.scores(row, 1, {}, ())
    scorer.ids = counted
    return scorer, shortcut
