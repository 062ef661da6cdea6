"""Finds the input formats in this folder, and tells which of them a file has."""

import importlib
import inspect
import pkgutil
from functools import cache

from features.io import formats
from features.io.formats.base import InputFormat
from features.io.splits import InputFile
from features.io.text import TextFile

MAX_MAGIC_BYTES = 16


@cache
def input_formats() -> dict[str, type[InputFormat]]:
    """Every format, by its name."""
    by_name = {}
    for module_info in pkgutil.iter_modules(formats.__path__):
        module = importlib.import_module(f"{formats.__name__}.{module_info.name}")
        for _, member in inspect.getmembers(module, inspect.isclass):
            if issubclass(member, InputFormat) and not inspect.isabstract(member):
                by_name[member.name] = member
    return by_name


def detect_format(file: InputFile, encoding: str) -> type[InputFormat]:
    """Returns the file's format, judged by its content, since the names of log files say little."""
    candidates = input_formats().values()
    with file.location.open() as stream:
        head = stream.read(MAX_MAGIC_BYTES)
    for candidate in candidates:
        if not candidate.is_text and candidate.recognizes(file, head):
            return candidate
    text = TextFile(file, encoding).sample.lstrip()
    for candidate in candidates:
        if candidate.is_text and candidate.recognizes(file, text):
            return candidate
    return next(candidate for candidate in candidates if candidate.accepts_any_text)


def format_by_suffix(path: str) -> type[InputFormat] | None:
    """The format that a file's name suggests, for a file that cannot be opened or does not exist yet."""
    return next((candidate for candidate in input_formats().values() if path.endswith(candidate.suffixes)), None)


def may_be_in_lake_table(format_name: str | None) -> bool:
    """Whether files with this `format:` setting may belong to a lake table. None stands for Spark's default."""
    input_format = input_formats().get(format_name or "")
    return format_name is None or (input_format is not None and input_format.in_lake_tables)


@cache
def lake_data_suffixes() -> tuple[str, ...]:
    """The suffixes of the files in which Delta Lake, Iceberg and Hudi keep their rows."""
    lake_formats = [candidate for candidate in input_formats().values() if candidate.in_lake_tables]
    return tuple(suffix for lake_format in lake_formats for suffix in lake_format.suffixes)
