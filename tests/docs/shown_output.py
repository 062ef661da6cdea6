"""Compares the output that a page shows with the real output."""

import re

NUMBER = re.compile(r"[-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?")


def _masked(text):
    """The text without its spacing, with # for each number and one character for each rule or bar."""
    text = re.sub(r"[─━╸╺]+", "─", NUMBER.sub("#", text))
    return "".join(text.split())


def missing_lines(shown, output):
    """The lines of `shown` that `output` lacks. Numbers and spacing may differ, and … stands for any text."""
    masked_output = _masked(output)
    return [
        line
        for line in shown.splitlines()
        if not re.search(".*?".join(map(re.escape, _masked(line).split("…"))), masked_output)
    ]
