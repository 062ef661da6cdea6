"""Recognizes the folders of Delta Lake, Iceberg and Hudi tables. Only a table's log says which of its files count."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from pyarrow import fs

from features.io.locations import Location
from features.runtime.errors import RecmillError

_LOG_FOLDERS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi", "metadata": "an Iceberg"}


class LakeTableError(RecmillError):
    pass


@dataclass(frozen=True)
class LakeTable:
    folder: Location
    kind: str

    def refuse_any_of(self, paths: Iterable[str], setting: str) -> None:
        if any(path.startswith(f"{self.folder.path}/") for path in paths):
            raise LakeTableError(
                f"{setting}: {self.folder} is {self.kind} table, whose files also hold overwritten and deleted rows. "
                "Write its current rows to a plain folder of parquet. Or, in a pipeline file, let a Spark that has "
                "the connector read it: give `table`, or `format` with `options: {}`."
            )


def table_among(root: Location, entries: Iterable[fs.FileInfo]) -> LakeTable | None:
    """The table whose log is one of these entries, which are on the file system of `root`."""
    for entry in entries:
        if entry.type == fs.FileType.Directory and entry.base_name in _LOG_FOLDERS:
            log = root.at(entry.path)
            if log.name != "metadata" or any(".metadata.json" in file.base_name for file in log.children()):
                return LakeTable(log.parent, _LOG_FOLDERS[log.name])
    return None


def table_above(place: Location) -> LakeTable | None:
    """The table that a file or folder is within, as far up as the folders may be read."""
    with suppress(OSError):
        while (place := place.parent).path.strip("/"):
            if table := table_among(place, place.filesystem.get_file_info([(place / n).path for n in _LOG_FOLDERS])):
                return table
    return None
