"""Decides which days a job builds, why, and in which passes. Nothing here reads data or needs Spark."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import cached_property
from itertools import pairwise
from typing import Literal

from features.columns.days import Days, day_span, describe_days
from features.config.pipeline import DataPipeline
from features.io.splits import InputFile
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.manifest import EventChange, JobRecord, Manifest
from features.store.staleness import PlannedChanges, days_to_refresh, stale_days

CHUNK_DAYS, MOST_CHUNKS, CHUNK_BYTES = 30, 8, 64 * 2**30
LEAST_CHUNK_BYTES = 2**29
"""Less input is built again, after a failure, in less time than more chunks would always take."""
NEW, FILES_CHANGED, LATE_ROWS = "it is new", "its files have changed", "it has gained rows"
StoredDays = Mapping[date, Manifest]


def files_fingerprint(files: Sequence[InputFile]) -> str:
    return fingerprint([(file.name, file.size, file.modified) for file in files])


@dataclass(frozen=True)
class BuildRequest:
    days: Days
    rebuild: Literal["", "rebuild", "refit"] = ""
    stored_only: bool = False
    """Then no new day is built, and of the stored `days` only those that have gained rows or are stale."""
    grown: frozenset[date] = frozenset()
    """Days that are known to have gained some."""

    @property
    def automatic(self) -> bool:
        """Whether the job itself chooses the stored days to build again. It then never replaces rows by fewer."""
        return self.stored_only or not (self.days or self.rebuild)

    def digest(self, pipeline: DataPipeline) -> str:
        return fingerprint(
            [str(self.days), pipeline.meaning(), sorted(pipeline.source.gaps), pipeline.fit.definition()]
        )


@dataclass(frozen=True)
class RowCountChanges:
    """What only reading the source tells about stored days."""

    grown: frozenset[date] = frozenset()
    shrunk: frozenset[date] = frozenset()
    """The source no longer has all that the store has of these."""

    def __or__(self, other: "RowCountChanges") -> "RowCountChanges":
        return RowCountChanges(self.grown | other.grown, self.shrunk | other.shrunk)

    def __bool__(self) -> bool:
        return bool(self.grown or self.shrunk)


@dataclass(frozen=True)
class PassPlan:
    """One pass over the input."""

    days: Days
    files: list[InputFile]
    done: frozenset[date] = frozenset()
    """Days to leave alone."""

    @cached_property
    def files_by_day(self) -> dict[date | None, list[InputFile]]:
        """Under None are the files whose rows have their day from their time."""
        found: dict[date | None, list[InputFile]] = {}
        for file in self.files:
            found.setdefault(file.day, []).append(file)
        return found

    @property
    def dated(self) -> bool:
        return bool(self.files) and None not in self.files_by_day

    def fingerprint_of(self, day: date) -> str:
        return self._undated_fingerprint or files_fingerprint(self.files_by_day.get(day, []))

    @cached_property
    def _undated_fingerprint(self) -> str | None:
        return None if self.dated else files_fingerprint(self.files)


@dataclass(frozen=True)
class BuildPlan:
    passes: list[PassPlan] = field(default_factory=list)
    reasons: dict[date, str] = field(default_factory=dict)
    """The days to build, as far as they are known before the rows are read."""
    changed: list[date] = field(default_factory=list)
    """Days that stay as they are, though their files have changed."""
    gone: list[date] = field(default_factory=list)
    """Days that stay as they are, since the source no longer has them."""
    resumed: JobRecord | None = None


def days_between(start: date, end: date) -> list[date]:
    return [start + timedelta(n) for n in range((end - start).days + 1)]


def files_for_days(
    pipeline: DataPipeline, days: Days, files: list[InputFile], gaps: Collection[date] = ()
) -> list[InputFile]:
    """The files that can hold rows of `days`. Without {dt} or a time column, their day is the one given."""
    source = pipeline.source
    if not source.by_folder:
        if source.time:
            return files
        if days.start is None or days.start != days.end:
            raise RecmillError(
                "These rows have no day. Name their time column in source.time, put {dt} in source.path, "
                "or give the whole source one day with --date."
            )
        files = [replace(file, day=days.start) for file in files]
    return [file for file in files if file.day and file.day in days and file.day not in gaps]


def require_every_day(pipeline: DataPipeline, days: Days, files: list[InputFile], stored: Collection[date]) -> None:
    """Each day that is asked for, or that new days would leave behind, needs a {dt} folder or to be a declared gap."""
    present = {file.day for file in files if file.day}
    if not present:
        return
    span, known = f"source.path has {min(present)} to {max(present)}", {*present, *stored, *pipeline.source.gaps}
    fix = "If there will never be any, list those days in source.gaps."
    if not (within := [day for day in known if day in days]):
        raise RecmillError(f"No rows for {days}: {span}. Nothing was written. {fix}")
    new = sorted(day for day in present - {*stored, *pipeline.source.gaps} if day in days)
    first = max((day for day in stored if day < new[0]), default=new[0]) if new else max(within)
    last = max((day for day in {*present, *stored} if day in days), default=first) if days or new else first
    if days.start:  # one end alone is only a bound, and may lie beyond the source's days
        first, last = (days.start, days.end) if days.end else (min(within), last)
    if absent := [day for day in days_between(first, last) if day not in known]:
        raise RecmillError(f"No files for {describe_days(absent)}: {span}. Nothing was written. {fix}")


def require_unchanged(pipeline: DataPipeline, days: Days, stored: StoredDays) -> None:
    """The newest stored day, and any that is asked for, must have been built from this pipeline."""
    meaning, asked = pipeline.meaning(), [d for d in stored if days and d in days and stored[d].expired_rows is None]
    for day in [*asked, *list(stored)[-1:]]:
        if changes := stored[day].changes(meaning):
            added = pipeline.features.keys() - stored[day].spec["features"].keys()
            raise RecmillError(
                f"The pipeline has changed since {day} was built: {', '.join(changes)}.\n"
                "Add --rebuild to build its days again (and --restart, to train anew). Or use another store."
                + f" Or let a new feature begin with `since: {max(stored) + timedelta(1)}`."
                * any(f"features.{name}" in changes for name in added)
            )


def changed_tables(pipeline: DataPipeline, manifest: Manifest) -> list[str]:
    """The ZCH tables that were built with other settings."""
    built, specs = manifest.spec["features"], pipeline.zch_tables()
    return [
        table
        for table in filter(manifest.maps.__contains__, specs)
        if any(built[name].get("zch") != specs[table].definition() for name in pipeline.tables[table] if name in built)
    ]


def rebuildable(pipeline: DataPipeline, manifest: Manifest) -> bool:
    """Whether a job may build a stored day again without being asked to."""
    is_current = manifest.expired_rows is None and not manifest.changes(pipeline.meaning())
    return is_current and manifest.day not in pipeline.source.gaps


def plan_build(
    pipeline: DataPipeline,
    request: BuildRequest,
    files: list[InputFile],
    sides: Callable[[date], list[str]],
    stored: StoredDays,
    new_outcomes: Callable[[Manifest], bool],
    counts: RowCountChanges,
    broken: Collection[date],
) -> BuildPlan:
    """New days are built, and days that have gained rows or are stale.

    Days that are asked for by name are built if they are out of date in any way, and all with --rebuild.
    """
    days, gaps, meaning = request.days, pipeline.source.gaps - stored.keys(), pipeline.meaning()
    if request.stored_only:
        gaps = frozenset(days_between(min(stored), max(stored))) - stored.keys()
    else:
        require_every_day(pipeline, days, files, stored)
    whole = PassPlan(days, files_for_days(pipeline, days, files, gaps))
    by_time = bool(pipeline.source.time) and not pipeline.source.by_folder
    folders = set(filter(None, whole.files_by_day))
    revived = request.rebuild and days.start
    asked = {day: own for day, own in stored.items() if day in days and (revived or own.expired_rows is None)}
    buildable = {day: manifest for day, manifest in asked.items() if by_time or day in folders}
    changed = {day for day, manifest in buildable.items() if manifest.input_fingerprint != whole.fingerprint_of(day)}
    changed |= {day for day, manifest in buildable.items() if new_outcomes(manifest)}
    resumed = _interrupted(request, request.digest(pipeline), stored, {*buildable, *folders})

    def automatic_reason(day: date, manifest: Manifest) -> str | None:
        if day in counts.grown:
            return LATE_ROWS
        if by_time or day not in changed:
            return FILES_CHANGED if new_outcomes(manifest) else None
        # Files of the same size have most likely been copied or moved, which must not build every day again.
        size = sum(file.size for file in whole.files_by_day[day])
        resized = not manifest.own_input or manifest.own_input[1] != size
        return FILES_CHANGED if resized or day in broken or new_outcomes(manifest) else None

    def reason(day: date, manifest: Manifest) -> str | None:
        if request.automatic:
            why = None if day in counts.shrunk else automatic_reason(day, manifest)
            return why if why and rebuildable(pipeline, manifest) else None
        if changes := manifest.changes(meaning):
            return f"the pipeline has changed: {', '.join(changes)}"
        if day in changed:
            return FILES_CHANGED
        if [side.fingerprint for side in manifest.sides] != sides(day) and manifest.expired_rows is None:
            return "a side table has changed"
        if tables := changed_tables(pipeline, manifest):
            return f"the zch settings of {', '.join(tables)} have changed"
        rebuilt = resumed and manifest.job.began == resumed.began
        return f"--{request.rebuild} asks for it" if request.rebuild and not rebuilt else None

    reasons = {day: why for day, manifest in buildable.items() if (why := reason(day, manifest))}
    reasons |= dict.fromkeys(folders - stored.keys(), NEW)
    coming = foreseen(pipeline, reasons, stored)
    if not request.rebuild and (stale := stale_days(stored, coming)):
        fixed = {*(stored.keys() - buildable.keys()), *counts.shrunk}
        if request.automatic:
            fixed.update(day for day, manifest in buildable.items() if manifest.changes(meaning))
        for day in days_to_refresh(stored, days, coming, fixed):
            reasons.setdefault(day, stale.get(day, "a stale day's state comes through it"))

    done = frozenset({*stored, *gaps} - reasons.keys())
    if not by_time:
        passes = _passes_by_folder(pipeline, whole, sorted(reasons), done)
    elif reasons or not _searched(pipeline, request, whole, stored):
        passes = _passes_by_time(pipeline, whole, done, request.stored_only and bool(changed))
    else:
        passes = []
    gone = [day for day in asked if day not in buildable and asked[day].rows] if request.rebuild else []
    return BuildPlan(passes, dict(sorted(reasons.items())), sorted(changed & folders & done), gone, resumed)


def foreseen(pipeline: DataPipeline, days: Iterable[date], stored: StoredDays) -> PlannedChanges:
    """The changes that building some days makes, supposing that their events do change."""
    serial, newest = next_serial(stored), max(stored, default=date.min)

    def change(name: str, day: date) -> EventChange:
        old = stored[day].past.get(name) if day in stored else None
        until = max(day_span(day, pipeline.source.timezone)[1] - 1, (old and old.latest) or 0)
        return EventChange(day=day, serial=serial, until=until)

    return {
        name: [change(name, day) for day in days if (feature.since or day) <= day < newest]
        for name, feature in pipeline.past.items()
    }


def next_serial(stored: StoredDays) -> int:
    return 1 + max((manifest.job.serial for manifest in stored.values()), default=0)


def _interrupted(request: BuildRequest, digest: str, stored: StoredDays, days: Collection[date]) -> JobRecord | None:
    """The same rebuild, if it made the store's last commit and has days left."""
    if not stored or not request.rebuild:
        return None
    latest = max(stored.values(), key=lambda manifest: manifest.job.serial)
    same = (latest.job.request, latest.job.rebuild) == (digest, request.rebuild)
    return latest.job if same and not latest.job.ended_with and latest.day < max(days, default=date.min) else None


def _searched(pipeline: DataPipeline, request: BuildRequest, whole: PassPlan, stored: StoredDays) -> bool:
    """Whether a job has already been through these very files for these days."""
    digest = request.digest(pipeline)
    return not request.rebuild and any(
        (manifest.job.request, manifest.job.ended_with, manifest.input_fingerprint)
        == (digest, len(stored), whole.fingerprint_of(day))
        for day, manifest in stored.items()
    )


def chunk_days(pipeline: DataPipeline, days: int) -> int:
    """Each chunk costs a few Spark jobs however little it has, so by default a long range has longer ones."""
    return pipeline.job.chunk_days or max(CHUNK_DAYS, -(-days // MOST_CHUNKS))


def _passes_by_folder(
    pipeline: DataPipeline, whole: PassPlan, days: list[date], done: frozenset[date]
) -> list[PassPlan]:
    chunks, size, longest, beginnings = list[list[date]](), 0, chunk_days(pipeline, len(days)), pipeline.beginnings
    for day in days:
        own = sum(file.size for file in whole.files_by_day[day])
        worth_it = pipeline.job.chunk_days or size >= LEAST_CHUNK_BYTES
        full = chunks and ((len(chunks[-1]) >= longest and worth_it) or size + own > CHUNK_BYTES)
        if not chunks or full or any(chunks[-1][0] < since <= day for since in beginnings):
            chunks.append([])
            size = 0
        chunks[-1].append(day)
        size += own
    return [
        PassPlan(Days(chunk[0], chunk[-1]), [file for day in chunk for file in whole.files_by_day[day]], done)
        for chunk in chunks
    ]


def _passes_by_time(pipeline: DataPipeline, whole: PassPlan, done: frozenset[date], recount: bool) -> list[PassPlan]:
    """Any file may have any day, so there is one pass, unless features begin within the days.

    To `recount` the rows of days that are all done takes a pass too.
    """
    days = whole.days
    starts = [days.start, *(since for since in pipeline.beginnings if since in days and since != days.start)]
    spans = [Days(start, after - timedelta(1) if after else days.end) for start, after in pairwise([*starts, None])]
    return [
        PassPlan(span, whole.files, done)
        for span in spans
        if recount or not (span.start and span.end and done.issuperset(days_between(span.start, span.end)))
    ]
