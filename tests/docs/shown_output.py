"""Compares the output that a page shows with the real output."""

import math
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


def has_figures(line, output):
    """Whether the output has the line, with the same whole numbers and with fractions within 0.01."""
    literal_parts = [re.escape("".join(part.split())).replace("…", ".*?") for part in NUMBER.split(line)]
    pattern = f" ?({NUMBER.pattern})".join(literal_parts)
    spaced_numbers = re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", " ".join(output.split()))
    shown = [float(number.replace(",", "")) for number in NUMBER.findall(line)]
    return not shown or any(
        all(
            math.isclose(number, float(real.replace(",", "")), abs_tol=0.01)
            for number, real in zip(shown, match.groups(), strict=True)
        )
        for match in re.finditer(f"(?={pattern})", spaced_numbers)
    )
