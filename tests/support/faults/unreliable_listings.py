"""An fsspec file system, `unreliable://`, over the local disk, whose listings fail or leave entries out."""

import errno
from dataclasses import dataclass, field

import fsspec
from fsspec.implementations.local import LocalFileSystem


def _fail(paths):
    raise OSError(errno.EIO, "Input/output error")


WRONG_ANSWERS = {
    "empty": lambda paths: [],
    "first half": lambda paths: paths[: len(paths) // 2],
    "second half": lambda paths: paths[len(paths) // 2 :],
    "no records": lambda paths: [path for path in paths if not path.endswith(".json")],
    "error": _fail,
}


@dataclass
class ListingFault:
    answer: str = "empty"
    """A key of WRONG_ANSWERS."""
    at: int | None = None
    """The number of the listing that gets the wrong answer, counted from 0."""
    folder: str | None = None
    """Every listing of this folder gets it too."""
    hidden: tuple[str, ...] = ()
    """Paths that no listing shows."""
    listed: list[str] = field(default_factory=list)
    """The folders that have been listed so far."""


class UnreliableListings(LocalFileSystem):
    protocol = "unreliable"
    fault = ListingFault()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unreliable://"))

    def find(self, path, **options):
        """pyarrow lists through this."""
        fault = UnreliableListings.fault
        details = LocalFileSystem().find(self._strip_protocol(path), **options)
        entries = sorted(details.keys() - {path, *fault.hidden})
        number = len(fault.listed)
        fault.listed.append(path)
        if number == fault.at or path == fault.folder:
            entries = WRONG_ANSWERS[fault.answer](entries)
        return {entry: details[entry] for entry in entries}


fsspec.register_implementation("unreliable", UnreliableListings, clobber=True)
