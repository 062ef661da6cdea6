"""Finds the files that no committed day needs. Only names that recmill gives are looked at."""

import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from itertools import compress

from pyarrow import fs

from features.io.locations import DRAFT_PREFIX, Location
from features.runtime.console import warn
from features.runtime.errors import RecmillError
from features.store.maintenance.writer_lease import WriterLease, read_leases
from features.store.manifest import Manifest
from features.store.store import Store

AREAS = ("features", "rejects", "zch", "past", "catalogue", "outcomes", "labels", "sides", "fitted", "_staging")
SCORE_STAGING_PREFIX, ABANDONED_AFTER_SECONDS = "_staging-", 86_400
MANIFESTS_TO_TRY = 64
_JOB = "[0-9a-f]{12}"
_OURS = re.compile(
    rf"""(?P<unit>
        features/dt=[^/]+/(part-\d+-{_JOB}[^/]*\.parquet | _manifest-\d+\.json)
      | labels/[^/]+/dt=[^/]+/part-\d+-{_JOB}[^/]*\.parquet
      | rejects/dt=[^/]+/part-{_JOB}[^/]*\.parquet
      | (zch|past|catalogue|outcomes)/[^/]+/[\d-]+-{_JOB}[^/-]*(?=-\d+\.parquet)
      | sides/[^/]+-{_JOB}[^/]*(?=/part-)
      | fitted/\d+-{_JOB}[^/]*\.json
      | _staging/.*
      | .*/{DRAFT_PREFIX}[^/]*
    )""",
    re.VERBOSE,
)
_DAY = re.compile(r"(?:(?:features|rejects|labels/[^/]+)/dt=|(?:zch|past|catalogue|outcomes)/[^/]+/)(\d{4}-\d\d-\d\d)")
_WHAT_TO_DO = "So no leftovers were removed. If the storage is failing, try again once it is sound."


def _needed_by(manifest: Manifest) -> Iterator[str]:
    """Files, links of chains and folders, under the store's root."""
    for name in (manifest.file_name, *(file.name for file in manifest.files)):
        yield f"features/dt={manifest.day}/{name}"
    yield from (f"rejects/dt={manifest.day}/{name}" for name in manifest.reject_files)
    yield from (f"zch/{table}/{link}" for table, record in manifest.maps.items() for link in record.chain)
    yield from (f"past/{name}/{link}" for name, record in manifest.past.items() for link in record.chain)
    yield from (f"catalogue/{own.item}/{own.name}" for own in [manifest.catalogue] if own)
    yield from (
        f"outcomes/{name}/{own.name}" for name, own in manifest.outcomes.items() if manifest.expired_rows is None
    )
    yield from (
        f"labels/{name}/dt={manifest.day}/{own}" for file in manifest.files for name, own in file.labels.items()
    )
    yield from (side.folder for side in manifest.sides)
    yield f"fitted/{manifest.fit}"


class IncompleteListing(RecmillError):
    """The store may have a manifest that was not seen, so it cannot be told which files are needed."""


def find_orphans(
    store: Store, manifests: Mapping[date, Manifest], to_commit: Iterable[Manifest] = (), jobs: Iterable[str] = ()
) -> dict[str, int]:
    """Each file's path under the store's root, and its size, once `to_commit` have replaced their days' manifests.

    Raises IncompleteListing unless the files bear out that `manifests` are the newest of all committed days.
    `jobs` may have left uncommitted files, like those that hold a claim or died with one.
    """
    sizes = {
        posixpath.relpath(info.path, store.root.path): info.size or 0
        for area in AREAS
        for info in (store.root / area).all_children(recursive=True)
        if info.is_file
    }
    claimants = {job for claim in read_leases(store.root).values() for job in (claim.job, *claim.replaces)}
    _require_all_manifests(store, manifests, sizes.keys(), claimants.union(jobs))
    after = {**manifests, **{manifest.day: manifest for manifest in to_commit}}
    return {path: sizes[path] for path in _not_named_by(after.values(), sizes)}


def _not_named_by(manifests: Iterable[Manifest], paths: Iterable[str]) -> list[str]:
    needed = {unit for manifest in manifests for unit in _needed_by(manifest)}
    return [path for path in paths if (match := _OURS.match(path)) and match["unit"] not in needed]


def _require_all_manifests(
    store: Store, manifests: Mapping[date, Manifest], paths: Set[str], unfinished: Set[str]
) -> None:
    """A file that no manifest names must be explained: its day was committed again, or its job never got that far."""
    with ThreadPoolExecutor(16 if store.root.scheme else 1) as pool:
        superseded = list(compress(manifests, pool.map(store.is_superseded, manifests.values())))
    if superseded:
        raise _doubt(store, superseded[0], "has a newer manifest than its listing showed")
    by_day = defaultdict[date, list[str]](list)
    for path in _not_named_by(manifests.values(), paths):
        if DRAFT_PREFIX not in path and (match := _DAY.match(path)):
            with suppress(ValueError):  # it is no date
                by_day[date.fromisoformat(match[1])].append(path)
    for day, found in by_day.items():
        folder, manifest = f"features/dt={day}/", manifests.get(day)
        unexplained = [path for path in found if not any(job in path for job in unfinished)]
        in_partition = any(path.startswith(folder) for path in unexplained)
        if manifest:
            if in_partition and any(folder + file.name not in paths for file in manifest.files):
                raise _doubt(store, day, "lacks files that its manifest names, and has others")
        elif _is_committed(store, day):
            raise _doubt(store, day, "has a manifest that its listing did not show")
        # A day whose folder is gone, while others are seen, was deleted by hand.
        elif in_partition or (unexplained and (not manifests or store.partition(day).exists())):
            raise _doubt(store, day, f"shows no manifest, though the store has {unexplained[0]}")
    if not manifests:
        # Side tables and fits have no day in their names.
        for path in _not_named_by((), paths):
            if path.startswith(("sides/", "fitted/")) and not any(job in path for job in unfinished):
                raise IncompleteListing(f"{store.root} shows no day, though it has {path}. {_WHAT_TO_DO}")


def _is_committed(store: Store, day: date) -> bool:
    """gc removes a day's older manifests, so the one that stands may have any number."""
    with ThreadPoolExecutor(16 if store.root.scheme else 1) as pool:
        files = [store.manifest_file(day, number) for number in range(1, MANIFESTS_TO_TRY + 1)]
        return store.has(day) or any(pool.map(Location.can_open, files))


def _doubt(store: Store, day: date, finding: str) -> IncompleteListing:
    return IncompleteListing(
        f"{store.partition(day)} {finding}. {_WHAT_TO_DO} If the day is damaged: recmill fg --date {day} --rebuild"
    )


def list_files(entry: Location) -> list[fs.FileInfo]:
    return [info] if (info := entry.info()).is_file else entry.all_children()


def is_abandoned(entry: Location) -> bool:
    """For what training and scoring write. They hold no claim, so only its age tells that its job is dead."""
    times = [each.mtime_ns for each in list_files(entry) or [entry.info()]]
    return all(each and each / 1e9 < time.time() - ABANDONED_AFTER_SECONDS for each in times)


def score_staging_folders(scores: Location) -> list[Location]:
    """The folders of scoring jobs that are under way, or were killed."""
    found = (info for info in scores.all_children() if re.fullmatch(SCORE_STAGING_PREFIX + _JOB, info.base_name))
    return [scores.at(info.path) for info in found]


def remove_files(store: Store, paths: Collection[str]) -> None:
    """With the local folders that have nothing left in them. The caller holds the claim."""
    (store.root / "_staging").remove()
    for path in paths:
        (store.root / path).remove()
    if store.root.scheme:
        return
    for area in (store.root / name for name in AREAS):
        listed = area.children(recursive=True)
        filled = {posixpath.dirname(info.path) for info in listed if info.is_file}
        for info in listed:
            if info.type == fs.FileType.Directory and info.path not in filled:
                area.at(info.path).remove_if_empty()
        area.remove_if_empty()


def clean_up_after_job(store: Store, claim: WriterLease) -> None:
    """Removes what this writer and the dead ones before it did not commit, and the rows that they replaced.

    If that cannot be told, the claim stays untidy, and the next writer tries again.
    """
    jobs, manifests = [claim.job, *claim.replaces], store.manifests()
    replaced_rows = tuple(
        f"{area}/dt={manifest.day}/part-"
        for manifest in manifests.values()
        if manifest.job.id in jobs and manifest.number > 1
        for area in ("features", "rejects")
    )
    try:
        paths = find_orphans(store, manifests, jobs=jobs)
    except IncompleteListing as error:
        warn(str(error))
        store.staging(claim.job).remove()
        return
    if claim.held():
        remove_files(
            store,
            [p for p in paths if DRAFT_PREFIX in p or p.startswith(replaced_rows) or any(job in p for job in jobs)],
        )
    else:  # the rest may be the next writer's
        for path in (path for path in paths if claim.job in path):
            (store.root / path).remove()
    claim.untidy = False
