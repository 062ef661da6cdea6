"""The time zone in which Spark wrote an ORC file's timestamps. pyarrow does not give it, so the footers are read."""

import zlib
from collections.abc import Iterator

import pyarrow as pa
from pyarrow import orc

_STRIPES = 3
"""A field of the file's footer."""
_OFFSET, _INDEX_LENGTH, _DATA_LENGTH, _FOOTER_LENGTH = 1, 2, 3, 4
"""The fields of a stripe's entry there."""
_WRITER_TIMEZONE = 3
"""A field of a stripe's footer."""


def spark_writer_zone(stream: pa.NativeFile, file: orc.ORCFile) -> str | None:
    """None for a file of another writer, such as Hive or pyarrow, whose timestamps are a wall clock's times."""
    if b"org.apache.spark.version" not in file.metadata or not file.nstripes:
        return None

    def field(number: int, offset: int, length: int) -> bytes:
        message = b"".join(_decompressed(stream.read_at(length, offset), file))
        return next(value for key, value in _fields(message) if key == number and isinstance(value, bytes))

    footer_end = file.file_length - 1 - file.file_postscript_length
    entry = field(_STRIPES, footer_end - file.file_footer_length, file.file_footer_length)
    stripe = {key: value for key, value in _fields(entry) if isinstance(value, int)}
    offset = stripe[_OFFSET] + stripe[_INDEX_LENGTH] + stripe[_DATA_LENGTH]
    return field(_WRITER_TIMEZONE, offset, stripe[_FOOTER_LENGTH]).decode()


def _decompressed(data: bytes, file: orc.ORCFile) -> Iterator[bytes]:
    """With Snappy and LZ4, the last piece is followed by padding."""
    if file.compression == "UNCOMPRESSED":
        yield data
        return
    while data:
        length, is_plain = divmod(int.from_bytes(data[:3], "little"), 2)
        piece, data = data[3 : 3 + length], data[3 + length :]
        if is_plain:
            yield piece
        elif file.compression == "ZLIB":
            yield zlib.decompress(piece, -zlib.MAX_WBITS)
        elif file.compression == "ZSTD":
            yield pa.CompressedInputStream(pa.BufferReader(piece), "zstd").read()
        else:
            codec = "lz4_raw" if file.compression == "LZ4" else "snappy"
            yield pa.decompress(piece, file.compression_size, codec, asbytes=True)


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The numbers and values of a protobuf message's fields. ORC's footers have only varints and byte strings."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value, at = _varint(message, at)
        if tag & 7 == 2:
            yield tag >> 3, message[at : at + value]
            at += value
        else:
            yield tag >> 3, value


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    end = next(at for at in range(start, len(data)) if data[at] < 128) + 1
    return sum((byte & 127) << 7 * place for place, byte in enumerate(data[start:end])), end
