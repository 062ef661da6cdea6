"""Warnings about data that can be built, but is probably not what its owner thinks."""

from collections.abc import Collection, Sequence
from datetime import date
from itertools import groupby

from features.columns.days import Days, describe_days
from features.config.pipeline import DataPipeline
from features.quality.pending_days import today
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.store.manifest import Manifest
from features.store.staleness import days_to_refresh, stale_days
from spark_jobs.planning.build_plan import StoredDays, changed_tables, days_between
from spark_jobs.stages.compute_features import StagedBatch


def changed_input(days: list[date]) -> None:
    if days:
        warn(
            f"the input of {describe_days(days)} has changed since it was built, without gaining rows. To build it "
            "again, name its days."
        )


def changed_side_tables(newest: Manifest, fingerprints: list[str]) -> None:
    if [side.fingerprint for side in newest.sides] != fingerprints:
        warn(
            f"a side table has changed since {newest.day} was built. The next day takes it up, or --date {newest.day}."
        )


def changed_settings(pipeline: DataPipeline, newest: Manifest) -> None:
    if tables := changed_tables(pipeline, newest):
        warn(
            f"the zch settings of {', '.join(tables)} have changed since {newest.day} was built. The next day takes "
            f"them up, or --date {newest.day}."
        )


def gone_days(days: list[date]) -> None:
    if days:
        warn(f"the source no longer has {describe_days(days)}; the store keeps what it had.")


def missing_days(new: set[date], stored: set[date]) -> None:
    if new:
        since = max((day for day in stored if day < min(new)), default=min(new))
        if absent := [day for day in days_between(since, min(new)) if day not in stored and day not in new]:
            warn(f"the store lacks {describe_days(absent)}, from before these days.")


def empty_columns(pieces: Sequence[StagedBatch]) -> None:
    days: dict[str, list[date]] = {}
    for day, own in groupby(sorted(pieces), key=lambda piece: piece.day):
        for column in sorted(frozenset.intersection(*(piece.empty for piece in own))):
            days.setdefault(column, []).append(day)
    for column, empty in days.items():
        warn(f"column {column} has no value on {describe_days(empty)}. Was it renamed, or do a join's keys not match?")


def pending(days: list[date], zone: str) -> None:
    now = today(zone)
    if now in days:
        say(f"{now} has not ended in {zone}, so it is left for a later run. To build it as it is: --end {now}")
    if strays := [day for day in days if day != now]:
        warn(
            f"the rows of {describe_days(strays)} are dated well after the others, as by a wrong clock. They are left "
            f"until the log reaches them. To build them now: --end {max(strays)}"
        )


def only_pending(days: list[date], zone: str) -> RecmillError:
    return RecmillError(
        f"The source has only {describe_days(days)}, which has not ended in {zone}. Run again once it has, or build it "
        f"as it is with --end {max(days)}. Later runs add the rest of its rows."
    )


def late_rows(days: Collection[date]) -> None:
    if days:
        warn(f"{describe_days(list(days))} has gained rows or outcomes since it was built. Name it, with --mend.")


def fewer_rows(days: Collection[date]) -> None:
    if days:
        warn(
            f"the source has fewer rows of {describe_days(list(days))} than the store, which keeps what it had. To "
            "replace those rows, name their days."
        )


def stale(stored: StoredDays, fixed: Collection[date]) -> None:
    """The source no longer has the `fixed` days."""
    if not (reasons := stale_days(stored)):
        return
    days = days_to_refresh(stored, Days(), fixed=fixed)
    fix = f" To bring them up to date: --start {days[0]} --end {days[-1]}" if days else ""
    if lasting := sorted(reasons.keys() - days):
        fix = f" Nothing can mend {describe_days(lasting)} until the source has every day since then again.{fix}"
    warn(f"the point-in-time features of {describe_days(list(reasons))} are stale: {reasons[min(reasons)]}.{fix}")
