"""Columns as Spark sees them. Each has a name of ours, so that no column's name ever becomes SQL."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Literal

import pyarrow as pa

from features.columns.column import Column, convert_or_null
from features.engine.input_table import InputTable
from features.sql.expression import Expression
from features.sql.type_inference import ReadAs

Form = Literal["plain", "id", "presence", "number", "label number"]


class SqlColumns:
    def __init__(self, typed: Collection[str]) -> None:
        self.typed = typed
        self.aliases: dict[tuple[str, Form], str] = {}

    def alias(self, name: str, form: Form) -> str:
        return self.aliases.setdefault((name, form), f"__c{len(self.aliases)}")

    def render(
        self, expression: Expression, types: Mapping[str, pa.DataType], result: ReadAs, deferred: Collection[str] = ()
    ) -> str:
        """The expression over these views. Bad numbers in the `deferred` columns are null to it."""

        def column_sql(name: str, use: ReadAs) -> str:
            form: Form = "label number" if name in deferred else "number"
            form = (
                "plain" if use == "plain" or types[name] != pa.string() else "presence" if use == "presence" else form
            )
            return f"({self.alias(name, form)} <> 0)" if use == "flag" else self.alias(name, form)

        return expression.render(types, result, column_sql, self.typed)

    def of(self, source: InputTable) -> dict[str, tuple[str, Form]]:
        return {alias: view for view, alias in self.aliases.items() if view[0] in source.names}

    def fields(self, source: InputTable) -> list[pa.Field]:
        kinds = {"id": pa.string(), "presence": pa.string(), "number": pa.float64(), "label number": pa.float64()}
        return [
            pa.field(alias, kinds.get(form) or source.types[name]) for alias, (name, form) in self.of(source).items()
        ]

    def compute(self, source: InputTable, table: pa.Table) -> dict[str, pa.Array]:
        for name, form in self.of(source).values():
            if form == "id":
                source.require_usable_ids(table, name)
        return {
            alias: self.view(source.column(table, name), form, source.conform)
            for alias, (name, form) in self.of(source).items()
        }

    @staticmethod
    def view(column: Column, form: Form, plain: Callable[[Column], pa.Array]) -> pa.Array:
        forms: dict[Form, Callable[[Column], pa.Array]] = {
            "plain": plain,
            "presence": Column.presence,
            "id": Column.id,
            "number": Column.exact_number,
            # A label's bad number matters only if `where` keeps the row, so it is refused later.
            "label number": partial(convert_or_null, Column.exact_number),
        }
        return forms[form](column)

    def restore_names(self, message: str) -> str:
        names = {alias: name for (name, _), alias in self.aliases.items()}
        return re.sub(r"__c\d+", lambda match: names.get(match[0], match[0]), message)
