"""Formats the lines of Markdown tables, so that a benchmark's output can be pasted into the docs."""


def table_row(*cells: object) -> str:
    """Returns one row, without a line break."""
    return f"| {' | '.join(map(str, cells))} |"


def table_header(*headings: str) -> str:
    """Returns the two lines that begin a table."""
    return table_row(*headings) + "\n" + "|---" * len(headings) + "|"
