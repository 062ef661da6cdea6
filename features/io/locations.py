"""A path on a local disk or in remote storage."""

import os
import posixpath
import re
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from features.runtime.errors import RecmillError

OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss")
PYARROW_SCHEMES = (*OBJECT_STORES, "hdfs", "viewfs")
DRAFT_PREFIX = "_draft-"
RETRY_PAUSES = (0.2, 1, 4, 10, 15)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Location:
    filesystem: fs.FileSystem
    path: str
    scheme: str = ""

    @classmethod
    def of(cls, uri: str | os.PathLike[str]) -> "Location":
        """A scheme that pyarrow lacks goes to fsspec, as does any with `fsspec+` before it."""
        scheme, remote, rest = str(uri).partition("://")
        if not remote or scheme == "file":
            return cls(fs.LocalFileSystem(), os.path.abspath(rest if remote else uri))
        authority, _, path = rest.partition("/")
        path, mark, query = path.partition("?") if "=" in path.partition("?")[2] else (path, "", "")
        try:
            if scheme not in PYARROW_SCHEMES:
                import fsspec

                theirs, path = fsspec.core.url_to_fs(str(uri).removeprefix("fsspec+"))
                return cls(fs.PyFileSystem(fs.FSSpecHandler(theirs)), path.rstrip("/"), scheme)
            # Only the bucket or host is parsed as a URI: the path may hold {dt} and wildcards.
            filesystem, root = fs.FileSystem.from_uri(f"{scheme.replace('s3a', 's3')}://{authority}/{mark}{query}")
        except (pa.ArrowException, OSError, ValueError, ImportError) as error:
            raise RecmillError(f"Cannot open {scheme}://{authority.rpartition('@')[2]}: {error}") from None
        return cls(filesystem, posixpath.join(root, path).rstrip("/"), scheme)

    @classmethod
    def of_mlflow(cls, uri: str) -> "Location":
        """MLflow shortens scheme:///path to scheme:/path, which would pass for a relative path."""
        return cls.of(re.sub(r"^([^:/]+):/(?!/)", r"\1:///", uri))

    def __truediv__(self, child: str) -> "Location":
        return self.at(posixpath.join(self.path, child))

    def __str__(self) -> str:
        if self.scheme:
            return f"{self.scheme}://{self.path}"
        near = os.path.relpath(self.path)
        return self.path if near.startswith("..") else near

    def at(self, path: str) -> "Location":
        return Location(self.filesystem, path, self.scheme)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return self.at(posixpath.dirname(self.path))

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def children(self, recursive: bool = False) -> list[fs.FileInfo]:
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))
        return sorted(found, key=lambda info: info.path)

    def all_children(self, recursive: bool = False) -> list[fs.FileInfo]:
        """What either of two listings shows, for callers that act on what is absent.

        A listing can leave entries out and raise nothing: pyarrow reports an I/O error of HDFS as "not found".
        """
        listings = [self.retrying(lambda: self.children(recursive)) for _ in range(2)]
        found = {info.path: info for listing in listings for info in listing}
        return [found[path] for path in sorted(found)]

    def can_open(self) -> bool:
        """Whether this file is there, by no listing and no `info`. Any trouble but its absence is raised."""
        try:
            self.retrying(self.open).close()
        except FileNotFoundError:
            return False
        return True

    def require_working_listing(self) -> None:
        """Raises if this folder lists as empty even with a file put there."""
        if self.all_children() or not self.exists():
            return
        probe = self / f"{DRAFT_PREFIX}{uuid.uuid4().hex[:8]}-probe"
        try:
            probe.write(b"")
            if not self.all_children():
                raise RecmillError(f"Listings of {self} leave out its files. Check the storage, and try again.")
        finally:
            probe.remove()

    def make_folder(self) -> None:
        self.filesystem.create_dir(self.path)

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def create(self) -> pa.NativeFile:
        return self.filesystem.open_output_stream(self.path, compression=None)

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        """Remote storage fails now and then, and is given half a minute to come back."""
        for pause in RETRY_PAUSES if self.scheme else ():
            try:
                return attempt()
            except (FileNotFoundError, PermissionError):
                raise
            except OSError:
                time.sleep(pause)
        return attempt()

    def write(self, content: bytes | pa.Buffer) -> None:
        with self.create() as file:
            file.write(content)

    def publish(self, content: bytes | pa.Buffer) -> None:
        """Creates a file that appears whole or not at all. Raises FileExistsError rather than replace one.

        A file system can do that by a link or a rename, and an object store does it with any upload or copy.
        """
        if self.scheme in OBJECT_STORES:
            self._require_free()
            self.write(content)
            return
        draft = self.parent / f"{DRAFT_PREFIX}{uuid.uuid4().hex[:8]}-{self.name}"
        try:
            draft.write(content)
            if not self.scheme:
                with suppress(OSError):  # some mounts have no hard links, and a taken name is found below
                    os.link(draft.path, self.path)
                    return
            self._require_free()
            try:
                self.filesystem.move(draft.path, self.path)
            except NotImplementedError:
                self.write(content)
        finally:
            draft.remove()

    def replace(self, content: bytes | pa.Buffer) -> None:
        """A reader gets the old content or the new, as does whoever comes after a crash."""
        if self.scheme in OBJECT_STORES:
            self.write(content)
            return
        draft = self.parent / f"{DRAFT_PREFIX}{uuid.uuid4().hex[:8]}-{self.name}"
        try:
            draft.write(content)
            self.filesystem.move(draft.path, self.path)
        finally:
            draft.remove()

    def _require_free(self) -> None:
        if self.exists():
            raise FileExistsError(self.path)

    def remove(self) -> None:
        """Deletes a file, or a folder and all in it, if it is there."""
        with suppress(FileNotFoundError):
            if (kind := self.info().type) == fs.FileType.Directory:
                self.filesystem.delete_dir(self.path)
            elif kind != fs.FileType.NotFound:
                self.filesystem.delete_file(self.path)

    def remove_if_empty(self) -> None:
        """Remote folders stay: pyarrow can only delete one with all in it, and a listing is no proof of nothing."""
        if not self.scheme:
            with suppress(OSError):
                os.rmdir(self.path)


def last_file_number(listed: Iterable[int], file_of: Callable[[int], Location], first: int = 1) -> int:
    """The highest number of a series of files, or `first - 1`. Those after the last `listed` are looked for by name."""
    last = max(listed, default=first - 1)
    while file_of(last + 1).can_open():
        last += 1
    return last
