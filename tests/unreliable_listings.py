"""An fsspec file system, `unreliable://`, over the local disk, whose listings fail or leave entries out."""

import errno
from dataclasses import dataclass, field

import fsspec
from fsspec.implementations.local import LocalFileSystem

WRONG_ANSWERS = {
    "empty": lambda paths: [],
    "first half": lambda paths: paths[: len(paths) // 2],
    "second half": lambda paths: paths[len(paths) // 2 :],
    "no records": lambda paths: [path for path in paths if not path.endswith(".json")],
    "error": None,
}


@dataclass
class Fault:
    """It strikes listing number `at`, or every listing of `folder`. And no listing shows the paths in `hidden`."""

    answer: str = "empty"
    at: int | None = None
    folder: str | None = None
    hidden: tuple[str, ...] = ()
    listed: list[str] = field(default_factory=list)


class UnreliableListings(LocalFileSystem):
    protocol = "unreliable"
    fault = Fault()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unreliable://"))

    def find(self, path, **options):
        """pyarrow lists through this."""
        fault, found = UnreliableListings.fault, LocalFileSystem().find(self._strip_protocol(path), **options)
        paths = sorted(each for each in found if each not in fault.hidden and each != path)
        fault.listed.append(path)
        if len(fault.listed) - 1 == fault.at or path == fault.folder:
            if fault.answer == "error":
                raise OSError(errno.EIO, "Input/output error")
            paths = WRONG_ANSWERS[fault.answer](paths)
        return {each: found[each] for each in paths}


fsspec.register_implementation("unreliable", UnreliableListings, clobber=True)
