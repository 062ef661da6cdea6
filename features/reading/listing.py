"""Finds the files that a path names, and cuts them into splits for Spark's tasks."""

import fnmatch
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date

import pyarrow as pa
from pyarrow import fs

from features.errors import RecmillError, nearest
from features.hashing import keys_of
from features.locations import Location

SPLIT_BYTES = 32 * 2**20
"""Row ids and the order of rows follow from the splits, so this does not vary with the cluster."""
_WILD = re.compile(r"[*?\[]|\{dt\}")
_DAY = r"(\d{4}-\d\d-\d\d|\d{8})"


class NoFiles(RecmillError):
    pass


@dataclass(frozen=True)
class InputFile:
    location: Location
    name: str
    """Its path below the fixed part of the pattern, which stays the same when the data moves."""
    size: int
    modified: int
    day: date | None = None


@dataclass(frozen=True)
class Split:
    """The records of a file that begin in a range of its bytes. If a file cannot be cut, its first split has all."""

    file: InputFile
    start: int
    stop: int

    @classmethod
    def whole(cls, file: InputFile) -> "Split":
        return cls(file, 0, file.size)

    @property
    def first_row_id(self) -> int:
        """Row ids rise through a file, from a start that its name decides."""
        key = int(keys_of(pa.array([f"{self.file.day or ''}/{self.file.name}"]))[0])
        return (key >> 1) + (self.start // SPLIT_BYTES << 32)


def splits_of(files: Sequence[InputFile]) -> list[Split]:
    return [
        Split(file, start, min(start + SPLIT_BYTES, file.size))
        for file in files
        for start in range(0, file.size, SPLIT_BYTES)
    ]


def list_files(pattern: str | Location, setting: str) -> list[InputFile]:
    """The files of a file, folder or glob, which may hold {dt}. Names that begin with _ or . are not data."""
    place = Location.of(pattern) if isinstance(pattern, str) else pattern
    root, steps = place, list[str]()
    try:
        while _WILD.search(root.path) and not root.exists():
            root, steps = root.parent, [root.name, *steps]
        base = root.parent if root.info().is_file else root
        files = [
            InputFile(root.at(info.path), posixpath.relpath(info.path, base.path), info.size, info.mtime_ns or 0, day)
            for info, day in _walk(root, root.info(), steps, None)
        ]
    except OSError as error:
        raise RecmillError(f"{setting}: cannot list {place}: {error}") from None
    if not any(file.size for file in files):
        raise NoFiles(f"{setting}: {_absence(place, root if any(map(_WILD.search, steps)) else place)}")
    return sorted({file.name: file for file in files if file.size}.values(), key=lambda file: file.name)


def _absence(place: Location, root: Location) -> str:
    if root.exists():
        return f"no file with data matches {place}." if root != place else f"{place} is empty."
    beside = (
        [info.base_name for info in root.parent.children()] if root.parent.info().type == fs.FileType.Directory else []
    )
    hint = nearest(root.name, beside, "names") if beside else ""
    return f"{root} does not exist. {hint if hint.startswith('Did') else ''}".strip()


def _walk(
    root: Location, here: fs.FileInfo, steps: Sequence[str], day: date | None
) -> Iterator[tuple[fs.FileInfo, date | None]]:
    if here.is_file and not steps:
        yield here, day
    if here.type != fs.FileType.Directory:
        return
    if steps and steps[0] == "**":
        yield from _walk(root, here, steps[1:], day)
    for child in root.at(here.path).children():
        if child.base_name.startswith(("_", ".")) and [child.base_name] != list(steps[:1]):
            continue
        if not steps or steps[0] == "**":
            yield from _walk(root, child, steps, day)
        elif match := re.match(fnmatch.translate(steps[0].replace("{dt}", "\0")).replace("\0", _DAY), child.base_name):
            named = _day(match[1], root.at(child.path)) if match.groups() else None
            if day is None or named in (None, day):
                yield from _walk(root, child, steps[1:], day or named)


def _day(text: str, place: Location) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise RecmillError(f'{place}: "{text}" stands where the path has {{dt}}, but is not a date.') from None
