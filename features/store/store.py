"""The store: daily partitions, ZCH maps, side tables and checkpoints under one folder or URI."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq

from features.columns.side_table import SideTable
from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.manifest import DataFile, FitRecord, Manifest, SideTableRecord, manifest_name

_MANIFEST = re.compile(r"/dt=(\d{4}-\d\d-\d\d)/_manifest-(\d+)\.json$")


class Store:
    def __init__(self, uri: str) -> None:
        self.root = Location.of(uri)
        try:
            taken = self.root.info().is_file
        except OSError as error:
            raise RecmillError(f"store: cannot reach {self.root}: {error}") from None
        if taken:
            raise RecmillError(f"store: {self.root} is a file. Name a folder.")

    def partition(self, day: date) -> Location:
        return self.root / "features" / f"dt={day}"

    def rejects(self, day: date) -> Location:
        return self.root / "rejects" / f"dt={day}"

    def labels(self, outcome: str, day: date) -> Location:
        return self.root / "labels" / outcome / f"dt={day}"

    def fit(self, name: str) -> FitRecord:
        return FitRecord.read(self.root / "fitted" / name)

    def write_fit(self, record: FitRecord, run: str) -> str:
        """It counts once a manifest has the name that this gives."""
        name = f"{record.number:06d}-{run}.json"
        (self.root / "fitted").make_folder()
        (self.root / "fitted" / name).write(record.encode())
        return name

    def manifests(self) -> dict[date, Manifest]:
        """The newest manifest of every committed day, in date order."""
        for _ in range(3):
            with suppress(FileNotFoundError):  # gc removed something between the listing and the reading
                return self._manifests()
        return self._manifests()

    def has(self, day: date) -> bool:
        """Whether the day is committed. It reads no manifest, and lists no other day."""
        return bool(self._manifest_numbers(day))

    def is_superseded(self, manifest: Manifest) -> bool:
        """Whether its day has a newer manifest, which is looked for by name."""
        return self.manifest_file(manifest.day, manifest.number + 1).can_open()

    def _manifest_numbers(self, day: date) -> list[int]:
        found = (_MANIFEST.search(info.path) for info in self.partition(day).all_children())
        return [int(match[2]) for match in found if match]

    def _manifests(self) -> dict[date, Manifest]:
        found = (_MANIFEST.search(info.path) for info in (self.root / "features").all_children(recursive=True))
        numbers = dict(sorted((date.fromisoformat(match[1]), int(match[2])) for match in found if match))
        with ThreadPoolExecutor(16 if self.root.scheme else 1) as pool:
            files = map(self.manifest_file, numbers, numbers.values())
            return dict(zip(numbers, pool.map(Manifest.read, files), strict=True))

    def staging(self, run: str) -> Location:
        return self.root / "_staging" / run

    def commit(self, manifest: Manifest) -> None:
        """Makes the manifest's files the day's rows."""
        if manifest.number == 1 and self.has(manifest.day):  # gc may have freed that name
            raise _committed_by_another(manifest.day)
        try:
            self.manifest_file(manifest.day, manifest.number).publish(manifest.encode())
        except FileExistsError:
            raise _committed_by_another(manifest.day) from None

    def sweep(self, manifest: Manifest) -> None:
        """Deletes the day's other data files, so that a plain parquet reader sees just the committed rows.

        A day's first manifest replaces nothing, so only its own job's files go: others may be of one that was not seen.
        """
        job = manifest.job.id if manifest.number == 1 else ""
        committed = {*(file.name for file in manifest.files), *manifest.reject_files}
        committed.update(name for file in manifest.files for name in file.labels.values() if name)
        of_labels = (self.labels(name, manifest.day) for name in manifest.outcomes)
        for folder in (self.partition(manifest.day), self.rejects(manifest.day), *of_labels):
            for info in folder.all_children():
                if info.base_name.startswith("part-") and job in info.base_name and info.base_name not in committed:
                    (folder / info.base_name).remove()

    def read_file(self, day: date, file: DataFile, columns: list[str]) -> pa.Table:
        return pa.concat_tables(self.read_row_group(day, file, own, columns) for own in range(len(file.row_groups)))

    def read_row_group(self, day: date, file: DataFile, group: int, columns: list[str]) -> pa.Table:
        """With any labels that have come since. Those that have not are null."""
        late = [name for name in columns if name in file.labels]
        own = [name for name in columns if name not in late]
        rows = self._read(day, self.partition(day) / file.name, file.bytes, group, own)
        for name in late:
            labels = pa.nulls(file.row_groups[group], pa.float32())
            if stored := file.labels[name]:
                labels = self._read(day, self.labels(name, day) / stored, None, group, [name])[name]
            rows = rows.append_column(name, labels) if rows.num_columns else pa.table({name: labels})
        return rows.select(columns) if late else rows

    def _read(self, day: date, location: Location, size: int | None, group: int, columns: list[str]) -> pa.Table:
        def read() -> pa.Table:
            with location.open() as stream:
                if size not in (None, stream.size()):
                    raise pa.ArrowInvalid(f"it has {stream.size():,} bytes, and its manifest says {size:,}")
                parquet = pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=bool(location.scheme))
                return parquet.read_row_group(group, columns, use_threads=False)

        try:
            return location.retrying(read)
        except FileNotFoundError:
            reason = f"it is gone. If {day} was rebuilt meanwhile, run this again"
        except (OSError, pa.ArrowException) as error:
            reason = str(error).strip().rstrip(".")
        raise RecmillError(f"Cannot read {location}: {reason}. To mend it: recmill fg --date {day} --rebuild")

    def side_table(self, record: SideTableRecord) -> SideTable:
        folder = self.root / record.folder
        if not folder.exists():
            raise RecmillError(f"The side table {folder} is gone. Build the newest day again with --rebuild.")
        return SideTable(record.key, pq.read_table(folder.path, filesystem=folder.filesystem, partitioning=None))

    def manifest_file(self, day: date, number: int) -> Location:
        return self.partition(day) / manifest_name(number)


def _committed_by_another(day: date) -> RecmillError:
    return RecmillError(f"Another job committed {day} meanwhile. Run one at a time on a store.")
