"""The bytes of a text file: decompressed, in UTF-8, and cut at line ends."""

import codecs
from collections.abc import Callable, Iterator
from functools import cache

import pyarrow as pa

from features.io.listing import FileSplit, InputFile
from features.io.locations import Location
from features.runtime.errors import RecmillError

BLOCK_BYTES = 8 * 2**20
SAMPLE_BYTES = 256 * 2**10
LONGEST_RECORD = 64 * 2**20
NOT_UTF8 = "not UTF-8 text. State the file's encoding, such as `encoding: cp1252`, or save it as UTF-8."

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"BZh91AY": "bz2"}
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class TextFile:
    def __init__(self, file: InputFile, encoding: str) -> None:
        self.file = file
        with file.location.open() as raw:
            magic = raw.read(8)
        if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise RecmillError(f"{file.location} is a zip archive or a workbook. Unpack it, or save it as CSV.")
        named = "bz2" if file.name.endswith(".bz2") else None
        self.compression = next((name for start, name in _COMPRESSIONS.items() if magic.startswith(start)), named)
        with self._open() as stream:
            head = stream.read(4)
        self.encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), encoding)
        if self.encoding == "utf-8" and b"\0" in head:  # valid UTF-8, but no text begins so
            raise RecmillError(f"{file.location} is {NOT_UTF8.replace('cp1252', 'utf-16-le')}")
        self._mark = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        self.splittable = self.compression is None and self.encoding == "utf-8"
        self.sample = next(self.blocks(FileSplit.whole(file), whole=True, size=SAMPLE_BYTES), b"")

    def blocks(self, split: FileSplit, whole: bool = False, skip: int = 0, size: int | None = None) -> Iterator[bytes]:
        """The lines that begin in the split, less the file's first `skip` bytes, in pieces that end anywhere."""
        size, skip = size or BLOCK_BYTES, skip + self._mark
        if self.splittable and not whole:
            yield from self._range(FileSplit(self.file, max(split.start, skip), split.stop), size, skip)
        elif split.start == 0:
            for piece in self._everything(size):
                if skip < len(piece):
                    yield piece[skip:]
                skip = max(0, skip - len(piece))

    def line_namer(self, split: FileSplit) -> Callable[[int], str]:
        """Names a line of the split by its number in the file, which is counted only if one is asked for."""

        @cache
        def before() -> int:
            return sum(block.count(b"\n") for block in self._range(FileSplit(self.file, 0, split.start), BLOCK_BYTES))

        return lambda line: f"line {before() + line + 1:,}"

    def _open(self) -> pa.NativeFile:
        return self.file.location.filesystem.open_input_stream(self.file.location.path, compression=self.compression)

    def _everything(self, size: int) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(self.encoding)()
        with self._open() as stream:
            try:
                while block := stream.read(size):
                    yield block if self.encoding == "utf-8" else decoder.decode(block).encode()
                decoder.decode(b"", final=True)
            except UnicodeError:
                raise RecmillError(f"{self.file.location} is not {self.encoding} text. Check `encoding`.") from None

    def _range(self, split: FileSplit, size: int, first: int = 0) -> Iterator[bytes]:
        with self.file.location.open() as raw:
            start = split.start if split.start <= first else _line_start(raw, split.start, split.stop)
            if start >= split.stop:
                return
            # Of a line that is too long, enough is given for the reader to refuse it.
            stop = _line_start(raw, split.stop, split.stop + LONGEST_RECORD + 1)
            for at in range(start, stop, size):
                yield raw.read_at(min(size, stop - at), at)


def require_short_line(text: bytes, location: Location, place: Callable[[int], str], line: int) -> None:
    """Of the first line in `text`, which need not be whole yet."""
    if len(text) > LONGEST_RECORD and max(text.find(end, 0, LONGEST_RECORD + 1) for end in (b"\n", b"\r")) < 0:
        raise RecmillError(
            f"{location}, {place(line)} is longer than {LONGEST_RECORD // 2**20} MB. Give each row a line of its own."
        )


def _line_start(raw: pa.NativeFile, at: int, limit: int) -> int:
    """The first start of a line at or after `at`, or else `limit` or the file's end."""
    at, limit = at - 1, min(limit, raw.size())
    while at < limit:
        piece = raw.read_at(min(65_536, limit - at), at)
        if (found := piece.find(b"\n")) >= 0:
            return at + found + 1
        at += len(piece)
    return limit
