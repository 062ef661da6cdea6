"""Keeps the served model in step with an alias, and with the state and the deltas that have been added to it."""

import gc
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from features.console import say, warn
from features.errors import BadValues, RecmillError
from features.evaluation import NO_KEY
from trainer.examples import Bags, Examples
from trainer.serving.deltas import CatchUp, DeltaFile, catch_up
from trainer.serving.devices import Devices
from trainer.serving.id_counts import IdCounts
from trainer.serving.scorer import Scorer
from trainer.serving.shortcut import Shortcut
from trainer.tracking.registry import connected, load_scorer, plain

PATIENCE, LONGEST_PAUSE = 10, 300


@dataclass(frozen=True)
class Served:
    scorer: Scorer
    shortcut: Shortcut | None
    uri: str
    version: int | None

    @property
    def state(self) -> str:
        """The day that its side tables and point-in-time state are of."""
        return str(self.scorer.inputs.past.clock.day)

    def __str__(self) -> str:
        inputs = self.scorer.inputs
        delta = f" and delta {self.scorer.delta[0].number}" if self.scorer.delta else ""
        return f"{self.uri}{delta}{f', with the state of {self.state}' * bool(inputs.sides or inputs.past.events)}"


class Follower:
    """A request holds `turn` and takes `current` once, so it sees one model throughout.

    The next version is whole before it takes its place. A delta changes the tables in place, between two requests.
    """

    def __init__(
        self, uri: str, tracking_uri: str | None, devices: Devices | None, poll_seconds: float, deltas: bool = True
    ) -> None:
        self.deltas, self.turn = deltas, threading.Lock()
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
            tables, state = id(self.current.scorer.tables), self.current.scorer.state
            replaced = self.poll() and (tables, state) != (id(self.current.scorer.tables), self.current.scorer.state)

    def poll(self) -> bool:
        """Whether it changed the model."""
        current, attempt, self._asked_at = self.current, None, time.monotonic()
        try:
            uri, own = self._wanted(), current.scorer.state
            state = "".join(current.scorer.export.states()[-1:]) if uri == current.uri else ""
            state, way = "" if own and state == own.name else state, self._way(current.scorer, uri == current.uri)
            self._asked_at = None
            if uri == current.uri and not (state or way.reload or way.files):
                self._problem = self._noted(_gap(way, uri))
                return False
            if (
                attempt := (uri, state or "".join(file.name for file in way.files[-1:]))
            ) == self._failed and time.monotonic() < self._retry_at:
                return False
            if state:
                scorer = current.scorer.with_state(current.scorer.export.state(state))
                self.current = Served(*_ready(scorer), uri, current.version)
            elif uri != current.uri or way.reload:
                self.current = self._loaded(uri, way.files if way.reload else None)
            else:
                self._apply(way.files)
        except Exception as error:  # whatever is wrong with the next model, this one goes on serving
            problem = f"cannot load {attempt[0]}" if attempt else f"cannot follow {self.uri}"
            self._problem = self._noted(f"{problem}: {plain(error)}")
            self._asked_at, self.failures = None, self.failures + 1
            if attempt:
                self._pause = min(2 * self._pause, LONGEST_PAUSE) if attempt == self._failed else self.poll_seconds
                self._failed, self._retry_at = attempt, time.monotonic() + self._pause
            return False
        self._problem = self._noted(_gap(way, uri))
        if self.current.scorer.tables is not current.scorer.tables or state or not current.scorer.delta:
            say(f"Now serving {self.current}.")
        return True

    def _noted(self, problem: str | None) -> str | None:
        if problem and problem != self._problem:
            warn(f"{problem} Still serving {self.current}.")
        return problem

    def _way(self, scorer: Scorer, wanted: bool = True) -> CatchUp:
        files = DeltaFile.among(scorer.export.files.names()) if self.deltas and wanted else []
        return catch_up(files, scorer.delta[0] if scorer.delta and wanted else None)

    def _apply(self, files: list[DeltaFile]) -> None:
        current = self.current
        scorer, switch = current.scorer.with_deltas(files)
        outdated = bool(current.shortcut and current.shortcut.holds_rows)
        with self.turn:
            switch()
            self.current = replace(current, scorer=scorer, shortcut=None if outdated else current.shortcut)
        if outdated:  # meanwhile requests go the general way
            self.current = replace(self.current, shortcut=Shortcut(scorer.inputs, scorer.maps))

    def _wanted(self) -> str:
        if not self._alias:
            return self.uri
        return f"models:/{self._alias[1]}/{self._client.get_model_version_by_alias(*self._alias.groups()).version}"

    def _loaded(self, uri: str, deltas: list[DeltaFile] | None = None) -> Served:
        """With those deltas, or else with any that it has. A fault in the latter is left for the next look to find."""
        scorer, version = load_scorer(uri, self.tracking_uri, self.devices), re.fullmatch(r"models:/[^/]+/(\d+)/?", uri)
        if scorer.warning:
            warn(scorer.warning)
        with suppress(*([RecmillError, OSError] if deltas is None else [])):
            if files := self._way(scorer).files if deltas is None else deltas:
                scorer, switch = scorer.with_deltas(files)
                switch()
        return Served(*_ready(scorer), uri, int(version[1]) if version else None)


def _gap(way: CatchUp, uri: str) -> str | None:
    if way.missing is None:
        return None
    return f"delta {way.missing} of {uri} is missing. Later ones wait until the stream has published a whole one."


def _ready(scorer: Scorer) -> tuple[Scorer, Shortcut | None]:
    """Raises if it cannot score. This also does all that is done on first use, which a request would wait for."""
    counted, scorer.ids = scorer.ids, IdCounts(scorer.features)  # these trials do not count
    layout, first_row = scorer.layout, Bags(np.zeros(1, np.int64), np.arange(2), None, np.zeros(1, np.int32))
    numbers = np.zeros((1, sum(layout.columns.values())), np.float32)
    timelines = {k: own.of_keys(np.array([NO_KEY]), pa.table({"": [0]})) for k, own in scorer.inputs.timelines.items()}
    try:
        scorer.outputs(Examples(dict.fromkeys(layout.slots, first_row), numbers, timelines))
    except BadValues:
        raise RecmillError("It gives no finite score.") from None
    shortcut = None if timelines else Shortcut(scorer.inputs, scorer.maps)
    for value in (None, "1"):
        row = {name: [value] for name in scorer.inputs.needs()}
        with suppress(RecmillError):  # a feature may well refuse such a row
            shortcut and shortcut.examples(row, 1, {})
        with suppress(RecmillError):
            scorer.of_records(row, 1, {}, ())
        with suppress(RecmillError):
            scorer.recommend([dict.fromkeys(row, value)])
    scorer.ids = counted
    return scorer, shortcut
