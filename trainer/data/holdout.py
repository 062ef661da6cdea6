"""Divides the store's rows into those to train on now and the holdout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from features.columns.days import Days, day_span, describe_days
from features.columns.times import HOUR, SECOND
from features.quality.pending_days import stray_days
from features.runtime.errors import RecmillError
from features.store.manifest import ROW_ID, TIME, Manifest
from features.store.store import Store
from trainer.config.segments import Cut, Segment, Split, SplitPart, TrainedDay, without_trained_rows
from trainer.data.plan import concatenate, places, row_groups

FindCut = Callable[[Manifest, int], Cut]


class TooEarly(RecmillError):
    """There are no rows to train on yet, which to a daily schedule is no mistake."""


@dataclass(frozen=True)
class Division:
    train: list[Segment]
    holdout: list[Segment]


def filled_days(manifests: Mapping[date, Manifest], days: Days) -> dict[date, Manifest]:
    """All that have rows, provided that one of `days` does."""
    filled = {day: manifest for day, manifest in manifests.items() if manifest.rows}
    if not any(day in days for day in filled):
        known = f"it has {describe_days(list(filled))}" if filled else "it is empty"
        raise TooEarly(f"The store has no rows for {days}: {known}. Build them with recmill fg.")
    return filled


def without_strays(manifests: Mapping[date, Manifest]) -> dict[date, Manifest]:
    strays = stray_days({day: manifest.expired_rows or manifest.rows for day, manifest in manifests.items()})
    return {day: manifest for day, manifest in manifests.items() if day not in strays}


def divide_by_split(
    manifests: Mapping[date, Manifest], days: Days, split: Split, trained: Mapping[date, TrainedDay]
) -> Division:
    """Every day has rows in each part, and those that are held out are never trained on."""
    start = days.start or min(trained, default=None)
    chosen = [day for day in filled_days(manifests, days) if day in Days(start, days.end)]
    split = replace(split, days=(chosen[0], chosen[-1])) if split.by and chosen else split
    parts: tuple[SplitPart, ...] = ("train", "test")
    return Division(
        *(without_trained_rows((Segment(day, split=split, part=part) for day in chosen), trained) for part in parts)
    )


def divide(
    manifests: Mapping[date, Manifest],
    days: Days,
    holdout: str,
    zone: str,
    trained: Mapping[date, TrainedDay],
    cut_at: FindCut,
) -> Division:
    """The holdout is the end of the days given. No row is trained on twice, or held out after it was trained on.

    Training never leaves a gap after a checkpoint: it takes up the last holdout, even if `days` begin later.
    """
    filled = filled_days(manifests if days.end else without_strays(manifests), days)
    start = (min(days.start, max(trained)) if days.start else min(trained)) if trained else days.start
    # A first model whose days are all holdout, as with one --date, learns from the days before them.
    for first in (start, None):
        chosen = [manifest for day, manifest in filled.items() if day in Days(first, days.end)]
        if not chosen:  # they are all from before the model's first day
            return Division([], [])
        day, cut = _boundary(chosen, holdout, zone, cut_at)
        train = [Segment(m.day) for m in chosen if m.day < day] + ([Segment(day, stop=cut)] if cut else [])
        held = [Segment(m.day, start=cut if m.day == day else None) for m in chosen if m.day >= day]
        if train or trained:
            return Division(without_trained_rows(train, trained), without_trained_rows(held, trained))
    raise TooEarly(
        f"train.holdout ({holdout}) takes every row of {describe_days([m.day for m in chosen])}, leaving none "
        "to train on. Build earlier days, or hold out less: hours (2h) or a share of the rows (20%)."
    )


def _boundary(chosen: list[Manifest], holdout: str, zone: str, cut_at: FindCut) -> tuple[date, Cut | None]:
    """Where the holdout begins: a day, and a place in it unless that is its first row."""
    amount, last = float(holdout[:-1]), chosen[-1]
    if holdout.endswith("d") or not amount:
        return last.day - timedelta(amount - 1), None
    if holdout.endswith("h"):
        # Hours count back from the end of the hour of the newest event, which a straggler cannot move past the day's.
        first, stop = day_span(last.day, zone)
        newest = min(max(int(last.columns[TIME].max or 0), first), stop - 1)
        moment = first + ((newest - first) // HOUR + 1 - int(amount)) * HOUR
        day = datetime.fromtimestamp(moment // SECOND, ZoneInfo(zone)).date()
        divided = any(m.day == day and (m.columns[TIME].min or 0) < moment for m in chosen)
        return day, (moment, 0) if divided and moment > day_span(day, zone)[0] else None
    left = max(1, round(sum(manifest.rows for manifest in chosen) * amount / 100))
    for manifest in reversed(chosen):
        if left <= manifest.rows:
            break
        left -= manifest.rows
    return manifest.day, cut_at(manifest, manifest.rows - left) if left < manifest.rows else None


def cut_finder(store: Store) -> FindCut:
    def cut_at(manifest: Manifest, rows_before: int) -> Cut:
        groups = row_groups([Segment(manifest.day)], {manifest.day: manifest})
        times, ids = places(concatenate([group.read(store, [TIME, ROW_ID]) for group in groups]))
        row = np.lexsort((ids, times))[rows_before]
        return int(times[row]), int(ids[row])

    return cut_at
