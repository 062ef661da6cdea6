"""Keeps the served model in step with an alias, and with the state and the deltas that have been added to it."""

import gc
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from features.columns.hashing import NO_KEY
from features.runtime.console import say, warn
from features.runtime.errors import BadValues, RecmillError
from trainer.batch.bags import Bags
from trainer.batch.feature_batch import FeatureBatch
from trainer.serving.deltas import CatchUpPlan, DeltaFile, plan_catch_up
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


@dataclass
class _Retries:
    """Spaces out the attempts to load one thing that keeps failing. Anything else is tried at once."""

    first_pause: float
    failed: str | None = None
    problem: str | None = None
    pause: float = 0
    next_at: float = 0

    def due(self, wanted: str) -> bool:
        return wanted != self.failed or time.monotonic() >= self.next_at

    def note_failure(self, wanted: str, problem: str) -> None:
        self.pause = min(2 * self.pause, LONGEST_PAUSE) if wanted == self.failed else self.first_pause
        self.failed, self.problem, self.next_at = wanted, problem, time.monotonic() + self.pause

    def clear(self) -> None:
        self.failed = self.problem = None


class ModelReloader:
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
        self._weight_retries, self._state_retries = _Retries(poll_seconds), _Retries(poll_seconds)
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
        """Whether it changed the model. The weights and the state are followed apart, so neither holds the other up."""
        before, self._asked_at = self.current, time.monotonic()
        try:
            uri = self._wanted()
            states = before.scorer.export.states() if uri == before.uri else []
            way = self._way(before.scorer, uri == before.uri)
        except Exception as error:  # whatever is wrong with the next model, this one goes on serving
            self._problem = self._noted(f"cannot follow {self.uri}: {plain(error)}")
            self.failures += 1
            return False
        finally:
            self._asked_at = None
        self._follow_weights(uri, way)
        self._follow_state(states[-1] if states else None)
        problems = self._weight_retries.problem or _gap(way, uri), self._state_retries.problem
        self._problem = self._noted(" Also, ".join(filter(None, problems)) or None)
        old, new = before.scorer, self.current.scorer
        if new.tables is not old.tables or new.state is not old.state:
            say(f"Now serving {self.current}.")
        return self.current is not before

    def _follow_weights(self, uri: str, way: CatchUpPlan) -> None:
        """To another version, or through this one's deltas."""
        current, retries = self.current, self._weight_retries
        if uri == current.uri and not (way.reload or way.files):
            retries.clear()
        elif retries.due(wanted := f"{uri} {way.files[-1].name}" if way.files else uri):
            try:
                if uri != current.uri:
                    self.current = self._loaded(uri)
                elif way.reload:
                    scorer = _with_deltas(current.scorer.reloaded(self.devices), way.files)
                    self.current = Served(*_ready(scorer), uri, current.version)
                else:
                    self._apply(way.files)
                retries.clear()
            except Exception as error:
                retries.note_failure(wanted, f"cannot load {uri}: {plain(error)}")
                self.failures += 1

    def _follow_state(self, newest: str | None) -> None:
        current, retries = self.current, self._state_retries
        if newest is None or (current.scorer.state and current.scorer.state.name == newest):
            retries.clear()
        elif retries.due(newest):
            try:
                scorer = current.scorer.with_state(current.scorer.export.state(newest))
                self.current = Served(*_ready(scorer), current.uri, current.version)
                retries.clear()
            except Exception as error:
                problem = f"cannot load the newest state of {current.uri}, {newest}: {plain(error)}"
                retries.note_failure(newest, f"{problem} recmill refresh writes a new state.")
                self.failures += 1

    def _noted(self, problem: str | None) -> str | None:
        if problem and problem != self._problem:
            warn(f"{problem} Still serving {self.current}.")
        return problem

    def _way(self, scorer: Scorer, wanted: bool = True) -> CatchUpPlan:
        files = DeltaFile.among(scorer.export.files.names()) if self.deltas and wanted else []
        return plan_catch_up(files, scorer.delta[0] if scorer.delta and wanted else None)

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

    def _loaded(self, uri: str) -> Served:
        """With any deltas that it has. A fault in those is left for the next look to find."""
        scorer, version = load_scorer(uri, self.tracking_uri, self.devices), re.fullmatch(r"models:/[^/]+/(\d+)/?", uri)
        if scorer.warning:
            warn(scorer.warning)
        with suppress(RecmillError, OSError):
            scorer = _with_deltas(scorer, self._way(scorer).files)
        return Served(*_ready(scorer), uri, int(version[1]) if version else None)


def _with_deltas(scorer: Scorer, files: list[DeltaFile]) -> Scorer:
    """For one that no request is using yet."""
    if files:
        scorer, switch = scorer.with_deltas(files)
        switch()
    return scorer


def _gap(way: CatchUpPlan, uri: str) -> str | None:
    if way.missing is None:
        return None
    return f"delta {way.missing} of {uri} is missing. Later ones wait until the stream has published a whole one."


def _ready(scorer: Scorer) -> tuple[Scorer, Shortcut | None]:
    """Raises if it cannot score. This also does all that is done on first use, which a request would wait for."""
    counted, scorer.ids = scorer.ids, IdCounts(scorer.features)  # these trials do not count
    layout, first_row = scorer.layout, Bags(np.zeros(1, np.int64), np.arange(2), None, np.zeros(1, np.int32))
    numbers = np.zeros((1, sum(layout.number_widths.values())), np.float32)
    timelines = {k: own.of_keys(np.array([NO_KEY]), pa.table({"": [0]})) for k, own in scorer.inputs.timelines.items()}
    try:
        scorer.outputs(FeatureBatch(dict.fromkeys(layout.slot_counts, first_row), numbers, timelines))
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
