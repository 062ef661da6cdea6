"""Divides the store's rows into those to train on now and the holdout."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from features.columns.days import Days, day_span, describe_days
from features.columns.times import HOUR, SECOND
from features.quality.pending_days import stray_days
from features.runtime.errors import RecmillError
from features.store.manifest import ROW_ID, TIME_COLUMN, Manifest
from features.store.store import Store
from trainer.config.segments import Cut, Segment, Split, TrainedDay, without_trained_rows
from trainer.data.read_plan import concatenate, row_groups, times_and_row_ids


class NothingToTrainOn(RecmillError):
    """No rows can be trained on yet: it is too early, or a broken day blocks them. A daily schedule accepts this."""


@dataclass(frozen=True)
class TrainAndHoldout:
    """The segments that a job trains on, and those that it holds out for evaluation."""

    train: list[Segment]
    holdout: list[Segment]


def days_with_rows(manifests: Mapping[date, Manifest], days: Days) -> dict[date, Manifest]:
    """Returns the manifests of all days that have rows. Raises `NothingToTrainOn` if none of `days` is among them."""
    with_rows = {day: manifest for day, manifest in manifests.items() if manifest.rows}
    if not any(day in days for day in with_rows):
        contents = f"it has {describe_days(list(with_rows))}" if with_rows else "it is empty"
        raise NothingToTrainOn(f"The store has no rows for {days}: {contents}. Build them with recmill fg.")
    return with_rows


def without_stray_days(manifests: Mapping[date, Manifest]) -> dict[date, Manifest]:
    """Drops the last days if they follow a gap and have few rows, as stray timestamps give."""
    strays = stray_days({day: manifest.expired_rows or manifest.rows for day, manifest in manifests.items()})
    return {day: manifest for day, manifest in manifests.items() if day not in strays}


def divide_by_split(
    manifests: Mapping[date, Manifest], days: Days, split: Split, trained: Mapping[date, TrainedDay]
) -> TrainAndHoldout:
    """Divides every day into the split's training and test parts. The test part is never trained on."""
    start = days.start or min(trained, default=None)
    chosen = [day for day in days_with_rows(manifests, days) if day in Days(start, days.end)]
    if split.by and chosen:
        split = replace(split, days=(chosen[0], chosen[-1]))
    train = [Segment(day, split=split, part="train") for day in chosen]
    test = [Segment(day, split=split, part="test") for day in chosen]
    return TrainAndHoldout(without_trained_rows(train, trained), without_trained_rows(test, trained))


def divide_by_time(
    manifests: Mapping[date, Manifest],
    days: Days,
    holdout: str,
    zone: str,
    trained: Mapping[date, TrainedDay],
    store: Store,
) -> TrainAndHoldout:
    """Holds out the newest rows of `days`: as many as `holdout` says, which is like "1d", "2h" or "20%".

    No row is trained on twice, or held out after it was trained on. Training never leaves a gap after a checkpoint:
    it takes up the last holdout, even if `days` begin later.
    """
    with_rows = days_with_rows(manifests if days.end else without_stray_days(manifests), days)
    start = days.start
    if trained:
        start = min(days.start, max(trained)) if days.start else min(trained)
    # A first model whose days are all holdout, as with one --date, learns from the days before them.
    for first_day in (start, None):
        chosen = {day: manifest for day, manifest in with_rows.items() if day in Days(first_day, days.end)}
        if not chosen:  # they are all from before the model's first day
            return TrainAndHoldout([], [])
        boundary, cut = _holdout_start(list(chosen.values()), holdout, zone, store)
        train = [Segment(day) for day in chosen if day < boundary]
        if cut:
            train.append(Segment(boundary, stop=cut))
        held_out = [Segment(day, start=cut if day == boundary else None) for day in chosen if day >= boundary]
        if train or trained:
            return TrainAndHoldout(without_trained_rows(train, trained), without_trained_rows(held_out, trained))
    raise NothingToTrainOn(
        f"train.holdout ({holdout}) takes every row of {describe_days(list(chosen))}, leaving none "
        "to train on. Build earlier days, or hold out less: hours (2h) or a share of the rows (20%)."
    )


def _holdout_start(manifests: list[Manifest], holdout: str, zone: str, store: Store) -> tuple[date, Cut | None]:
    """Returns the day on which the holdout begins, and a cut in it unless the whole day is held out."""
    amount = float(holdout[:-1])
    if holdout.endswith("d") or not amount:
        return manifests[-1].day - timedelta(amount - 1), None
    if holdout.endswith("h"):
        return _start_of_last_hours(manifests, int(amount), zone)
    rows = max(1, round(sum(manifest.rows for manifest in manifests) * amount / 100))
    return _start_of_last_rows(manifests, rows, store)


def _start_of_last_hours(manifests: list[Manifest], hours: int, zone: str) -> tuple[date, Cut | None]:
    # Hours count back from the end of the newest event's hour. A stray timestamp cannot move that out of the last day.
    day_start, day_stop = day_span(manifests[-1].day, zone)
    newest = min(max(int(manifests[-1].columns[TIME_COLUMN].max or 0), day_start), day_stop - 1)
    time = day_start + ((newest - day_start) // HOUR + 1 - hours) * HOUR
    day = datetime.fromtimestamp(time // SECOND, ZoneInfo(zone)).date()
    has_earlier_rows = any(
        manifest.day == day and (manifest.columns[TIME_COLUMN].min or 0) < time for manifest in manifests
    )
    return day, (time, 0) if has_earlier_rows and time > day_span(day, zone)[0] else None


def _start_of_last_rows(manifests: list[Manifest], rows: int, store: Store) -> tuple[date, Cut | None]:
    for manifest in reversed(manifests):
        if rows <= manifest.rows:
            break
        rows -= manifest.rows
    if rows >= manifest.rows:
        return manifest.day, None
    groups = row_groups([Segment(manifest.day)], {manifest.day: manifest})
    times, row_ids = times_and_row_ids(concatenate([group.read(store, [TIME_COLUMN, ROW_ID]) for group in groups]))
    first_held_out = np.lexsort((row_ids, times))[manifest.rows - rows]
    return manifest.day, (int(times[first_held_out]), int(row_ids[first_held_out]))
