"""Chooses the rows that a job trains on and holds out, around the days that are broken or excluded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date, timedelta

from features.columns.days import Days, describe_days
from features.runtime.console import say, warn
from features.store.manifest import Manifest
from features.store.store import Store
from features.store.verdicts import VerdictLog, describe_blocking_day
from trainer.config.pipeline import Pipeline
from trainer.config.segments import Segment, TrainedDay
from trainer.data.delayed_labels import can_read_together, due_rows, readable_due_rows
from trainer.data.holdout import NothingToTrainOn, TrainAndHoldout, divide_by_split, divide_by_time

QualityCheck = Callable[[Mapping[date, Manifest], VerdictLog, list[Segment], bool], None]
"""Called with (manifests, verdicts, training segments, whether the model has trained yet). Logs verdicts on days."""


@dataclass(frozen=True)
class RowChooser:
    """Divides the store's days into training and holdout rows."""

    pipeline: Pipeline
    store: Store
    manifests: Mapping[date, Manifest]
    verdicts: VerdictLog
    started_days: Mapping[date, TrainedDay]
    """The days that the model has already trained on, wholly or partly."""

    def choose(self, days: Days, check_quality: QualityCheck | None) -> tuple[TrainAndHoldout, list[date]]:
        """Returns the training and holdout rows, and the broken days that keep the job from going further."""
        division, blocking_days = self._up_to_first_broken_day(days, check_quality)
        if self.pipeline.tasks.due_columns:  # the model has delayed labels
            division = self._with_outcomes_checked(division)
        return division, blocking_days

    def _divide(self, days: Days) -> TrainAndHoldout:
        pipeline = self.pipeline
        skipped = self.verdicts.bad_days(self.manifests).skipped
        usable = {day: manifest for day, manifest in self.manifests.items() if day not in skipped}
        if split := pipeline.split:
            return divide_by_split(usable, days, split, self.started_days)
        zone = pipeline.data.source.timezone
        return divide_by_time(usable, days, pipeline.train.holdout, zone, self.started_days, self.store)

    def _up_to_first_broken_day(
        self, days: Days, check_quality: QualityCheck | None
    ) -> tuple[TrainAndHoldout, list[date]]:
        division = self._divide(days)
        if check_quality:
            check_quality(self.manifests, self.verdicts, division.train, bool(self.started_days))
        bad = self.verdicts.bad_days(self.manifests)
        if any(segment.day in bad.skipped for segment in division.train):
            # The check has just failed a day that is listed in source.gaps. Such days are skipped, so divide again.
            division = self._divide(days)
        if division.train:
            last_started_day = max(self.started_days, default=date.min)
            if newly_skipped := [day for day in bad.skipped if last_started_day < day < division.train[-1].day]:
                say(f"Skipping {describe_days(newly_skipped)}, which is excluded or listed in source.gaps.")

        blocking = {segment.day: bad.blocking[segment.day] for segment in division.train if segment.day in bad.blocking}
        if not blocking:
            return division, []
        last_usable_day = min(blocking) - timedelta(1)
        start = days.start
        if start and start > last_usable_day:  # the first day asked for is broken, so only earlier days are usable
            start = None
        try:
            division = self._divide(Days(start, last_usable_day))
        except NothingToTrainOn:
            raise NothingToTrainOn(describe_blocking_day(blocking)) from None
        warn(describe_blocking_day(blocking))
        return division, list(blocking)

    def _with_outcomes_checked(self, division: TrainAndHoldout) -> TrainAndHoldout:
        """Checks the older rows whose label windows close in each segment, and leaves out those of unusable days.

        A day is unusable if it is broken, excluded, or before the model's first day.
        """
        manifests, tasks = self.manifests, self.pipeline.tasks
        first_day = min([*self.started_days, *(segment.day for segment in division.train)])
        bad = self.verdicts.bad_days(manifests)

        def origin_days_due_in(segment: Segment) -> list[date]:
            return [rows.day for rows in due_rows(segment, manifests, tasks.due_columns)]

        def without_bad_days(segment: Segment) -> Segment:
            older = [day for day in origin_days_due_in(segment) if day != segment.day]
            unusable = tuple(day for day in older if day < first_day or day in bad.skipped or day in bad.blocking)
            return replace(segment, without=unusable)

        train = [without_bad_days(segment) for segment in division.train]
        holdout = [without_bad_days(segment) for segment in division.holdout]
        windows = [(opened, segment.day) for segment in train for opened in origin_days_due_in(segment)]
        if not (windows or self.started_days):
            raise NothingToTrainOn(f"No window of {tasks.main.label} has closed before the holdout. Build more days.")
        unreadable_days = {
            opened for opened, closed in windows if not can_read_together(manifests[opened], manifests[closed])
        }
        if unreadable_days:
            names = describe_days(list(unreadable_days))
            warn(f"{names} has expired or was built with other settings, so its late labels will not be trained on.")
        skipped_days_inside_windows = {
            day for day in bad.skipped for opened, closed in windows if opened < day < closed
        }
        if skipped_days_inside_windows:
            names = describe_days(list(skipped_days_inside_windows))
            warn(f"{names} is skipped, but its outcomes still count in the labels of the days before it.")
        for segment in (*train, *holdout):
            self._require_labels_filled(segment)
        return TrainAndHoldout(train, holdout)

    def _require_labels_filled(self, segment: Segment) -> None:
        """Raises if any delayed label of the segment is yet to be filled in. Listing its due rows checks that."""
        list(readable_due_rows(segment, self.manifests, self.pipeline.tasks.due_columns))
