"""The one style of table that commands print."""

from collections.abc import Iterable

from rich import box
from rich.table import Table


def text_table(headings: list[str], rows: Iterable[list[str]]) -> Table:
    """A table to print with a rich console. A heading that starts with ">" right-aligns its column."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
