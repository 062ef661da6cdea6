"""Small pieces of Markdown."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def blocks(*parts: str) -> str:
    """Joins paragraphs, leaving out empty ones."""
    return "\n\n".join(part.strip("\n") for part in parts if part)


def introduction(name: str) -> str:
    """Returns the hand-written text with which a generated page begins."""
    return (Path(__file__).with_name("introductions") / f"{name}.md").read_text(encoding="utf-8")


def anchor(heading: str) -> str:
    """Returns the anchor that GitHub and the site give a heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def series(words: Iterable[str], conjunction: str = "and") -> str:
    """Returns `a, b and c`."""
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def first_sentence(text: str) -> str:
    """Returns it on one line. A full stop ends it unless that is in parentheses, as in a citation."""
    paragraph = " ".join(text.partition("\n\n")[0].split())
    return re.split(r"(?<=\.) (?=[A-Z`]|recmill)(?![^(]*\))", paragraph)[0]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(text: str) -> str:
    # GitHub and MkDocs disagree about an escaped bar in a code span, but both read HTML.
    text = re.sub(r"`([^`]*)`", lambda code: f"<code>{code[1]}</code>" if "|" in code[1] else code[0], text)
    return " ".join(text.replace("|", "&#124;").split())
