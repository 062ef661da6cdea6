"""Finds the files that a path names, and cuts them into splits for Spark's tasks."""

import fnmatch
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import pyarrow as pa
from pyarrow import fs

from features.columns.hashing import hash_texts
from features.io.lake_tables import LakeTable, table_above, table_among
from features.io.locations import Location
from features.runtime.errors import RecmillError, did_you_mean

SPLIT_BYTES = 32 * 2**20
"""Row ids and the order of rows follow from the splits, so this does not vary with the cluster."""
_WILD = re.compile(r"[*?\[]|\{dt\}|\{hour\}")
_DAY, _HOUR = r"(\d{4}-\d\d-\d\d|\d{8})", r"(\d\d?)"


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
    hour: int | None = None


@dataclass(frozen=True)
class FileSplit:
    """The records of a file that begin in a range of its bytes. If a file cannot be cut, its first split has all."""

    file: InputFile
    start: int
    stop: int

    @classmethod
    def whole(cls, file: InputFile) -> "FileSplit":
        return cls(file, 0, file.size)

    @property
    def first_row_id(self) -> int:
        """Row ids rise through a file, from a start that its name decides."""
        key = int(hash_texts(pa.array([f"{self.file.day or ''}/{self.file.name}"]))[0])
        return (key >> 1) + (self.start // SPLIT_BYTES << 32)


def split_files(files: Sequence[InputFile]) -> list[FileSplit]:
    return [
        FileSplit(file, start, min(start + SPLIT_BYTES, file.size))
        for file in files
        for start in range(0, file.size, SPLIT_BYTES)
    ]


def matching_files(pattern: str | Location, setting: str, day: date | None = None) -> list[InputFile]:
    """Empty ones too, and perhaps none. Given a `day`, the folders of other days are not looked into."""
    return _matching(_place(pattern, setting), setting, day)[0]


def _place(pattern: str | Location, setting: str) -> Location:
    scheme = pattern.partition("://")[0] if isinstance(pattern, str) else pattern.scheme
    if str(pattern).startswith(f"{scheme}://") and scheme.lower().removeprefix("fsspec+") in ("http", "https"):
        raise RecmillError(
            f"{setting}: files are not read over HTTP. Download them, and give their path or an object store's URI."
        )
    return Location.of(pattern) if isinstance(pattern, str) else pattern


def _matching(place: Location, setting: str, day: date | None) -> tuple[list[InputFile], Location, list[str]]:
    root, steps = place, list[str]()
    try:
        while _WILD.search(root.path) and not root.exists():
            root, steps = root.parent, [root.name, *steps]
        base = root.parent if root.info().is_file else root
        tables = list[LakeTable]()
        files = [
            InputFile(root.at(info.path), posixpath.relpath(info.path, base.path), info.size, info.mtime_ns or 0, *when)
            for info, *when in _walk(root, root.info(), steps, day, None, tables)
        ]
        if columnar := [file.location.path for file in files if file.name.endswith((".parquet", ".orc"))]:
            for table in filter(None, [*tables, table_above(root)]):
                table.refuse_any_of(columnar, setting)
    except OSError as error:
        raise RecmillError(f"{setting}: cannot list {place}: {error}") from None
    return files, root, steps


def list_files(pattern: str | Location, setting: str) -> list[InputFile]:
    """Of a file, folder or glob, which may hold {dt} and {hour}. Names that begin with _ or . are not data."""
    files, root, steps = _matching(place := _place(pattern, setting), setting, None)
    if not any(file.size for file in files):
        raise NoFiles(f"{setting}: {_absence(place, root if any(map(_WILD.search, steps)) else place)}")
    return sorted({file.name: file for file in files if file.size}.values(), key=lambda file: file.name)


def _absence(place: Location, root: Location) -> str:
    if root.exists():
        return f"no file with data matches {place}." if root != place else f"{place} is empty."
    beside = (
        [info.base_name for info in root.parent.children()] if root.parent.info().type == fs.FileType.Directory else []
    )
    hint = did_you_mean(root.name, beside, "names") if beside else ""
    return f"{root} does not exist. {hint if hint.startswith('Did') else ''}".strip()


def _walk(
    root: Location, here: fs.FileInfo, steps: Sequence[str], day: date | None, hour: int | None, tables: list[LakeTable]
) -> Iterator[tuple[fs.FileInfo, Any, Any]]:
    """Each file, with its day and hour. The Delta, Iceberg and Hudi tables on the way are added to `tables`."""
    if here.is_file and not steps:
        yield here, day, hour
    if here.type != fs.FileType.Directory:
        return
    if steps and steps[0] == "**":
        yield from _walk(root, here, steps[1:], day, hour, tables)
    step = steps[0] if steps else ""
    marks = [own == "dt" for own in re.findall(r"\{(dt|hour)\}", step)]
    form = (
        fnmatch.translate(step.replace("{dt}", "\0").replace("{hour}", "\1")).replace("\0", _DAY).replace("\1", _HOUR)
    )
    children = root.at(here.path).children()
    if table := table_among(root, children):
        tables.append(table)
    for child in children:
        name, place = child.base_name, root.at(child.path)
        if name.startswith(("_", ".")) and not (name == step or (marks and name[0] == step[0])):
            continue
        if step in ("", "**"):
            yield from _walk(root, child, steps, day, hour, tables)
        elif match := re.match(form, name):
            found = list(zip(marks, match.groups(), strict=True))
            days = {*filter(None, [day]), *(_day(text, place) for is_day, text in found if is_day)}
            hours = {*([] if hour is None else [hour]), *(_hour(text, place) for is_day, text in found if not is_day)}
            if len(days) <= 1 and len(hours) <= 1:
                yield from _walk(root, child, steps[1:], min(days, default=None), min(hours, default=None), tables)


def _hour(text: str, place: Location) -> int:
    if int(text) > 23:
        raise RecmillError(f'{place}: "{text}" stands where the path has {{hour}}, but hours go from 00 to 23.')
    return int(text)


def _day(text: str, place: Location) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise RecmillError(f'{place}: "{text}" stands where the path has {{dt}}, but is not a date.') from None
