"""Chooses the rows that a job trains on and holds out, around the days that are broken or excluded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date, timedelta

from features.columns.days import Days, describe_days
from features.runtime.console import say, warn
from features.store.manifest import Manifest
from features.store.store import Store
from features.store.verdicts import VerdictLog, describe_hold
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, TrainedDay
from trainer.data.delayed_labels import can_read_together, due_rows, readable_due_rows
from trainer.data.holdout import Division, TooEarly, divide_by_split, divide_by_time

Vet = Callable[[Mapping[date, Manifest], VerdictLog, list[Segment], bool], None]
"""Judges the rows that a job is about to train on, and logs verdicts. The flag is whether the model has trained yet."""


@dataclass(frozen=True)
class RowChooser:
    """Divides the store's days into training and holdout rows. `reached` has the days that training has begun."""

    pipeline: Pipeline
    store: Store
    manifests: Mapping[date, Manifest]
    verdicts: VerdictLog
    reached: Mapping[date, TrainedDay]

    def choose(self, days: Days, vet: Vet | None) -> tuple[Division, list[date]]:
        """Returns the training and holdout rows, and the broken days that keep the job from going further."""
        division, blocking_days = self._up_to_first_broken_day(days, vet)
        if self.pipeline.tasks.due_columns:
            division = self._with_outcomes_checked(division)
        return division, blocking_days

    def _divide(self, days: Days) -> Division:
        pipeline, excluded = self.pipeline, self.verdicts.bad_days(self.manifests)[1]
        usable = {day: manifest for day, manifest in self.manifests.items() if day not in excluded}
        if split := pipeline.split:
            return divide_by_split(usable, days, split, self.reached)
        zone = pipeline.data.source.timezone
        return divide_by_time(usable, days, pipeline.train.holdout, zone, self.reached, self.store)

    def _up_to_first_broken_day(self, days: Days, vet: Vet | None) -> tuple[Division, list[date]]:
        division = self._divide(days)
        if vet:
            vet(self.manifests, self.verdicts, division.train, bool(self.reached))
        broken, excluded = self.verdicts.bad_days(self.manifests)
        if any(segment.day in excluded for segment in division.train):  # vetting has found a declared gap broken
            division = self._divide(days)
        if division.train:
            last_reached = max(self.reached, default=date.min)
            if skipped := [day for day in excluded if last_reached < day < division.train[-1].day]:
                say(f"Passing over {describe_days(skipped)}, which is set aside.")

        blocking = {segment.day: broken[segment.day] for segment in division.train if segment.day in broken}
        if not blocking:
            return division, []
        last = min(blocking) - timedelta(1)
        try:
            division = self._divide(Days(days.start if days.start and days.start <= last else None, last))
        except TooEarly:
            raise TooEarly(describe_hold(blocking)) from None
        warn(describe_hold(blocking))
        return division, list(blocking)

    def _with_outcomes_checked(self, division: Division) -> Division:
        """Checks the older rows whose label windows close in each segment, and leaves out those of unusable days.

        A day is unusable if it is broken, excluded, or before the model's first day.
        """
        manifests, tasks = self.manifests, self.pipeline.tasks
        first_day = min([*self.reached, *(segment.day for segment in division.train)])
        broken, excluded = self.verdicts.bad_days(manifests)

        def days_closing_on(segment: Segment) -> list[date]:
            return [closing.day for closing in due_rows(segment, manifests, tasks.due_columns)]

        def without_bad_days(segment: Segment) -> Segment:
            older = [day for day in days_closing_on(segment) if day != segment.day]
            unusable = tuple(day for day in older if day < first_day or day in excluded or day in broken)
            return replace(segment, without=unusable)

        train = [without_bad_days(segment) for segment in division.train]
        holdout = [without_bad_days(segment) for segment in division.holdout]
        windows = [(opened, segment.day) for segment in train for opened in days_closing_on(segment)]
        if not (windows or self.reached):
            raise TooEarly(f"No window of {tasks.main.label} has closed before the holdout. Build more days.")
        if lost := {
            opened for opened, closed in windows if not can_read_together(manifests[opened], manifests[closed])
        }:
            warn(f"{describe_days(list(lost))} has expired or was built otherwise, so its outcomes will not be learnt.")
        if inside := {day for day in excluded for opened, closed in windows if opened < day < closed}:
            warn(
                f"{describe_days(list(inside))} is set aside, but its outcomes are in the labels of the days before it."
            )
        for segment in (*train, *holdout):
            list(readable_due_rows(segment, manifests, tasks.due_columns))  # raises if labels are yet to be filled in
        return Division(train, holdout)
