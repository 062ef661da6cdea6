"""Finds the files that no committed day needs. Only names that recmill gives are looked at."""

import posixpath
import re
import time
from collections.abc import Collection, Iterable, Iterator

from pyarrow import fs

from features.locations import DRAFT, Location
from features.store import Store
from features.store.claim import Claim
from features.store.manifest import Manifest

AREAS = ("features", "rejects", "zch", "past", "catalogue", "outcomes", "labels", "sides", "fitted", "_staging")
STAGED_SCORES, ABANDONED_AFTER_SECONDS = "_staging-", 86_400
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
      | .*/{DRAFT}[^/]*
    )""",
    re.VERBOSE,
)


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


def unneeded(store: Store, manifests: Iterable[Manifest]) -> dict[str, int]:
    """Each file's path under the store's root, and its size."""
    needed, found = {unit for manifest in manifests for unit in _needed_by(manifest)}, {}
    for area in AREAS:
        for info in (store.root / area).children(recursive=True):
            path = posixpath.relpath(info.path, store.root.path)
            if info.is_file and (match := _OURS.match(path)) and match["unit"] not in needed:
                found[path] = info.size or 0
    return found


def files_of(entry: Location) -> list[fs.FileInfo]:
    return [info] if (info := entry.info()).is_file else entry.children()


def is_abandoned(entry: Location) -> bool:
    """For what training and scoring write. They hold no claim, so only its age tells that its job is dead."""
    times = [each.mtime_ns for each in files_of(entry) or [entry.info()]]
    return all(each and each / 1e9 < time.time() - ABANDONED_AFTER_SECONDS for each in times)


def staged_scores(scores: Location) -> list[Location]:
    """The folders of scoring jobs that are under way, or were killed."""
    return [scores.at(info.path) for info in scores.children() if re.fullmatch(STAGED_SCORES + _JOB, info.base_name)]


def remove(store: Store, paths: Collection[str]) -> None:
    """With the folders that have nothing left in them. The caller holds the claim."""
    (store.root / "_staging").remove()
    for path in paths:
        (store.root / path).remove()
    for area in (store.root / name for name in AREAS):
        listed = area.children(recursive=True)
        filled = {posixpath.dirname(info.path) for info in listed if info.is_file}
        for info in listed:
            if info.type == fs.FileType.Directory and info.path not in filled:
                area.at(info.path).remove_if_empty()
        area.remove_if_empty()


def tidy(store: Store, claim: Claim) -> None:
    """Removes what this writer and the dead ones before it did not commit, and the rows that they replaced."""
    jobs, manifests = [claim.job, *claim.replaces], store.manifests().values()
    theirs = tuple(
        f"{area}/dt={manifest.day}/part-"
        for manifest in manifests
        if manifest.job.id in jobs
        for area in ("features", "rejects")
    )
    paths = unneeded(store, manifests)
    if claim.held():
        remove(store, [p for p in paths if DRAFT in p or p.startswith(theirs) or any(job in p for job in jobs)])
    else:  # the rest may be the next writer's
        for path in (path for path in paths if claim.job in path):
            (store.root / path).remove()
    claim.untidy = False
