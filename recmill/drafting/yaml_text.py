"""The text of the pipeline file, and of the list of what was not carried over."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.message import Note

WIDTH = 116
_ONE_A_LINE = ("features", "tasks", "sequences", "groups", "tables")


def listed(notes: Sequence[Note]) -> list[str]:
    """Each reason once, and under it the places."""
    places: dict[str, list[str]] = {}
    for note in notes:
        places.setdefault(note.reason, []).append(f"{note.place} (line {note.line})")
    return [
        _printable(line)
        for reason, own in places.items()
        for line in (
            *textwrap.wrap(reason, WIDTH, initial_indent="- ", subsequent_indent="  "),
            *(f"    {p}" for p in own),
        )
    ]


def pipeline_text(heading: Sequence[str], content: Spec) -> str:
    comments = "\n".join(f"# {_printable(line)}".rstrip() for line in heading)
    return "\n\n".join([comments, *("\n".join(_lines(key, value, 0)) for key, value in content.items())]) + "\n"


def _lines(key: str, value: Any, depth: int, inline: bool = False) -> Iterator[str]:
    start = f"{'  ' * depth}{_flow(key)}:"
    if isinstance(value, dict) and value and not inline and (not depth or key in _ONE_A_LINE):
        yield start
        for inner, own in value.items():
            yield from _lines(inner, own, depth + 1, key in _ONE_A_LINE)
    else:
        yield f"{start} {_flow(value)}"


def _flow(value: Any) -> str:
    """PyYAML's writer goes by YAML 1.1, and would leave the word `1e3` bare, which recmill reads as a number."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    bare = isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./-]*", value)
    return (
        value
        if bare and value.lower() not in ("true", "false", "null")
        else _printable(json.dumps(value, ensure_ascii=False))
    )


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\u{ord(c):04x}" if ord(c) < 2**16 else f"\\U{ord(c):08x}" for c in text)
