"""Raw columns as Spark sees them: converted by recmill's own parsers, and under aliases.

Aliases keep any column's name from ever becoming SQL. One raw column has an alias for each form in which it is used.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Literal

import pyarrow as pa

from features.columns.column import Column, convert_or_null
from features.engine.tables.input_table import InputTable
from features.sql.expression import Expression
from features.sql.type_inference import ReadAs

Form = Literal["plain", "id", "presence", "number", "number or null"]
"""`presence` is text in which `NA` and the like are null. `number` refuses other text, unlike `number or null`."""
_FORM_TYPES = {"id": pa.string(), "presence": pa.string(), "number": pa.float64(), "number or null": pa.float64()}


class SqlColumns:
    """The columns to hand to Spark. All must be registered, through `alias` or `render`, before any is read."""

    def __init__(self, typed_columns: Collection[str], aliases: Mapping[tuple[str, Form], str] | None = None) -> None:
        self.typed_columns = typed_columns
        self.aliases = dict(aliases or {})

    def alias(self, name: str, form: Form) -> str:
        """Registers a raw column in a form, and returns the name that it has in Spark."""
        return self.aliases.setdefault((name, form), f"__c{len(self.aliases)}")

    def render(
        self, expression: Expression, types: Mapping[str, pa.DataType], result: ReadAs, lenient: Collection[str] = ()
    ) -> str:
        """Returns the expression's SQL over aliases. Bad numbers in the `lenient` columns are read as null."""

        def column_sql(name: str, use: ReadAs) -> str:
            if use == "plain" or types[name] != pa.string():
                alias = self.alias(name, "plain")
            elif use == "presence":
                alias = self.alias(name, "presence")
            else:
                alias = self.alias(name, "number or null" if name in lenient else "number")
            return f"({alias} <> 0)" if use == "flag" else alias

        return expression.render(types, result, column_sql, self.typed_columns)

    def restore_names(self, message: str) -> str:
        """Replaces the aliases in one of Spark's messages by the columns' names."""
        names = {alias: name for (name, _), alias in self.aliases.items()}
        return re.sub(r"__c\d+", lambda match: names.get(match[0], match[0]), message)

    def raw_names(self, table: InputTable) -> list[str]:
        """Returns the columns to read from a table."""
        return [name for _, name, _ in self._entries(table)]

    def fields(self, table: InputTable) -> list[pa.Field]:
        """Returns the names and types of what `compute` gives for a table."""
        return [
            pa.field(alias, table.types[name] if form == "plain" else _FORM_TYPES[form])
            for alias, name, form in self._entries(table)
        ]

    def compute(self, table: InputTable, rows: pa.Table) -> dict[str, pa.Array]:
        """Converts rows of a table, and returns the columns by alias. Raises `BadValues`."""
        entries = self._entries(table)
        for _, name, form in entries:
            if form == "id":
                table.require_usable_ids(rows, name)
        return {alias: convert(table.column(rows, name), form, table.conform) for alias, name, form in entries}

    def _entries(self, table: InputTable) -> list[tuple[str, str, Form]]:
        return [(alias, name, form) for (name, form), alias in self.aliases.items() if name in table.names]


def convert(column: Column, form: Form, to_plain: Callable[[Column], pa.Array]) -> pa.Array:
    """Returns a raw column in one of its forms. `to_plain` makes the plain one."""
    match form:
        case "plain":
            return to_plain(column)
        case "presence":
            return column.presence()
        case "id":
            return column.id()
        case "number":
            return column.exact_number()
        case "number or null":
            return convert_or_null(Column.exact_number, column)
