"""The ORC input format.

Spark writes instants as wall-clock times of its JVM's zone, which it names in each stripe's footer. pyarrow does not
expose those footers, so the one field is decoded here. They are protobuf messages, described by ORC's orc_proto.proto.
"""

import zlib
from collections.abc import Iterator

import pyarrow as pa
from pyarrow import orc

from features.columns.names import flatten_structs
from features.io.formats.columnar import ColumnarFormat, StoredSchema, zoneless_timestamp_columns
from features.io.splits import FileSplit, InputFile

# Protobuf field numbers.
_FOOTER_STRIPES = 3
_STRIPE_OFFSET = 1
_STRIPE_INDEX_LENGTH = 2
_STRIPE_DATA_LENGTH = 3
_STRIPE_FOOTER_LENGTH = 4
_STRIPE_FOOTER_WRITER_TIMEZONE = 3


class OrcFormat(ColumnarFormat):
    """An ORC file. One task reads the whole file, a stripe at a time."""

    name = "orc"
    suffixes = (".orc",)
    magic = (b"ORC",)
    in_lake_tables = True
    splittable = False

    @classmethod
    def recognizes(cls, file: InputFile, head: bytes) -> bool:
        """Checks the bytes after the magic too, since a CSV header may also begin with "ORC"."""
        return head.startswith(cls.magic) and not head[3:5].decode("latin-1").isprintable()

    def read_schema(self, stream: pa.NativeFile) -> StoredSchema:
        file = orc.ORCFile(stream)
        wall_clock_columns = [
            field.name
            for field in flatten_structs(file.schema.empty_table()).schema
            if (field.metadata or {}).get(b"spark.sql.catalyst.type") == b"timestamp_ntz"
        ]
        instant_zones = {}
        # Other writers, such as Hive and pyarrow, mean their timestamps as wall-clock times.
        by_spark = b"org.apache.spark.version" in file.metadata
        timestamps = zoneless_timestamp_columns(file.schema)
        if by_spark and timestamps and file.nstripes and (zone := _writer_time_zone(stream, file)):
            instant_zones = dict.fromkeys(timestamps, zone)
        return StoredSchema(file.schema, instant_zones, wall_clock_columns)

    def read_batches(
        self, stream: pa.NativeFile, split: FileSplit, columns: list[str]
    ) -> tuple[int, Iterator[pa.RecordBatch]]:
        file = orc.ORCFile(stream)
        return 0, (file.read_stripe(stripe, columns) for stripe in range(file.nstripes))


def _writer_time_zone(stream: pa.NativeFile, file: orc.ORCFile) -> str:
    """Reads the writer's time zone from the footer of the first stripe, which the file's footer locates."""

    def read_field(number: int, offset: int, length: int) -> bytes:
        message = b"".join(_decompress(stream.read_at(length, offset), file))
        return next(value for key, value in _protobuf_fields(message) if key == number and isinstance(value, bytes))

    footer_end = file.file_length - 1 - file.file_postscript_length
    first_stripe = read_field(_FOOTER_STRIPES, footer_end - file.file_footer_length, file.file_footer_length)
    stripe = {key: value for key, value in _protobuf_fields(first_stripe) if isinstance(value, int)}
    footer_offset = stripe[_STRIPE_OFFSET] + stripe[_STRIPE_INDEX_LENGTH] + stripe[_STRIPE_DATA_LENGTH]
    return read_field(_STRIPE_FOOTER_WRITER_TIMEZONE, footer_offset, stripe[_STRIPE_FOOTER_LENGTH]).decode()


def _decompress(data: bytes, file: orc.ORCFile) -> Iterator[bytes]:
    """Yields each compression block's content. With Snappy and LZ4, padding follows the last."""
    if file.compression == "UNCOMPRESSED":
        yield data
        return
    while data:
        length, is_uncompressed = divmod(int.from_bytes(data[:3], "little"), 2)
        block = data[3 : 3 + length]
        data = data[3 + length :]
        if is_uncompressed:
            yield block
        elif file.compression == "ZLIB":
            yield zlib.decompress(block, -zlib.MAX_WBITS)
        elif file.compression == "ZSTD":
            yield pa.CompressedInputStream(pa.BufferReader(block), "zstd").read()
        else:
            codec = "lz4_raw" if file.compression == "LZ4" else "snappy"
            yield pa.decompress(block, file.compression_size, codec, asbytes=True)


def _protobuf_fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The numbers and values of a message's fields. ORC's footers have only varints and byte strings."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        number, wire_type = divmod(tag, 8)
        value, offset = _read_varint(message, offset)
        if wire_type == 2:  # a byte string, of which `value` is the length
            yield number, message[offset : offset + value]
            offset += value
        else:
            yield number, value


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns the value of the varint at `start`, and the offset after it."""
    end = next(offset for offset in range(start, len(data)) if data[offset] < 128) + 1
    return sum((byte & 127) << (7 * index) for index, byte in enumerate(data[start:end])), end
