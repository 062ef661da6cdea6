"""Evaluates a subset of Spark SQL with Arrow, so that a feature's expression needs no Spark. Numbers are doubles."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from features.columns.column import NUMBER_PATTERN, Column
from features.columns.ragged import Ragged, is_list
from features.columns.values import as_text
from features.runtime.errors import RecmillError
from features.sql import functions as sql
from features.sql.expression import Expression, ReadAs, Typing, column_name

_Type = exp.DataType.Type
_INTEGER_BITS = {_Type.INT: 32, _Type.BIGINT: 64}
_FUNCTIONS = (sql.OF_NUMBERS, sql.OF_FLAGS, sql.OF_TEXT, sql.OF_ONE_TYPE)
_OWN = (exp.Column, exp.Literal, exp.Boolean, exp.Null, exp.Case, exp.If, exp.ArraySize, "dot")
_OPERANDS = ("this", "expression", "expressions", "low", "high", "decimals", "true", "false")


def _kind(node: exp.Expr) -> type[exp.Expr] | str:
    return node.name.lower() if isinstance(node, exp.Anonymous) else type(node)


def _operands(node: exp.Expr) -> list[exp.Expr]:
    """In the order of the function's parameters."""
    given = [node.args.get(name) for name in _OPERANDS]
    return [
        each
        for value in given
        for each in (value if isinstance(value, list) else [value])
        if isinstance(each, exp.Expr)
    ]


def first_unsupported_part(expression: Expression) -> str | None:
    """The first part of an expression that only Spark can evaluate."""
    for node in expression.tree.walk(prune=lambda node: isinstance(node, exp.Column | exp.DataType)):
        kind, operands = _kind(node), _operands(node)
        if kind in sql.OF_TEXT_AND_A_PATTERN:
            known = len(operands) == 2 and operands[1].is_string
        elif isinstance(node, exp.Cast):
            known = node.to.this in (*_INTEGER_BITS, _Type.DOUBLE, _Type.BOOLEAN, _Type.TEXT)
        elif isinstance(node, exp.Substring):
            start, length = (node.args.get(name) or exp.Literal.number(1) for name in ("start", "length"))
            bounds = (start.this if isinstance(start, exp.Neg) else start), length
            known = all(isinstance(bound, exp.Literal) and bound.is_int and int(bound.name) > 0 for bound in bounds)
        elif isinstance(node, exp.Is):
            known = isinstance(node.expression, exp.Null)
        elif kind in ("dot", "log1p"):
            known = len(operands) == (2 if kind == "dot" else 1)
        elif isinstance(node, exp.Trim | exp.Floor | exp.Ceil):
            known = len(operands) == 1 and not node.args.get("position")
        else:
            known = kind in _OWN or isinstance(node, exp.DataType) or any(kind in table for table in _FUNCTIONS)
        if not known:
            return node.sql("spark")
    return None


def runs_in_arrow(*expressions: Expression | None) -> bool:
    return not any(first_unsupported_part(expression) for expression in expressions if expression)


def parse_for_arrow(text: str, origin: str) -> Expression:
    """Parses an expression that must run without Spark."""
    expression = Expression(text, origin)
    if part := first_unsupported_part(expression):
        raise ValueError(
            f'{origin}: "{part}" is not in the part of Spark SQL that features can use, as they also run without '
            "Spark. docs/features.md lists that part; for more, use `type: python`."
        )
    return expression


def evaluate_expression(
    expression: Expression,
    columns: Mapping[str, Column],
    rows: int,
    result: ReadAs,
    separator: str | None = None,
    typed: Collection[str] = (),
) -> pa.Array:
    """Doubles, booleans or text. Empty text in a column is null, as it is everywhere."""
    typing = Typing({name: column.array.type for name, column in columns.items()}, result, typed)
    evaluator = _Evaluator(expression.origin, columns, rows, typing, separator)
    return {"plain": evaluator.value, "number": evaluator.number, "flag": evaluator.flag}[result](expression.tree)


@dataclass(frozen=True)
class _Evaluator:
    origin: str
    columns: Mapping[str, Column]
    rows: int
    typing: Typing
    separator: str | None

    def number(self, node: exp.Expr) -> pa.Array:
        if isinstance(node, exp.Column):
            return self._scalar(node).exact_number()
        return self._as_number(self.value(node), node)

    def flag(self, node: exp.Expr) -> pa.Array:
        value = self.value(node)
        return value if value.type == pa.bool_() else pc.not_equal(self._as_number(value, node), 0.0)

    def text(self, node: exp.Expr) -> pa.Array:
        if isinstance(node, exp.Column):  # so that a whole number is its digits, however the column is stored
            return _without_empty(as_text(self._scalar(node).array))
        return as_text(self.value(node))

    def value(self, node: exp.Expr) -> pa.Array:
        kind, operands = _kind(node), _operands(node)
        if isinstance(node, exp.Column):
            return self._column(node)
        if isinstance(node, exp.Null):
            return pa.nulls(self.rows)
        if isinstance(node, exp.Literal | exp.Boolean):
            return pa.repeat(float(node.name) if node.is_number else node.this, self.rows)
        if isinstance(node, exp.Cast):
            return self._cast(node)
        if isinstance(node, exp.Case | exp.If):
            return self._choice(node)
        if isinstance(node, exp.Is):
            found = self._is_null(node.this)
        elif kind in sql.OF_TEXT_AND_A_PATTERN:
            found = sql.OF_TEXT_AND_A_PATTERN[kind](self.text(operands[0]), operands[1].name)
        elif isinstance(node, exp.Substring):
            place, length = node.args["start"].to_py(), node.args.get("length")
            start = place - (place > 0)
            stop = start + int(length.name) if length and not start < 0 <= start + int(length.name) else None
            found = pc.utf8_slice_codeunits(self.text(node.this), start, stop)
        elif isinstance(node, exp.ArraySize):
            found = self._size(self._listed(node.this))
        elif kind == "dot":
            found = self._dot(*map(self._listed, operands))
        elif kind in sql.OF_ONE_TYPE:
            found = sql.OF_ONE_TYPE[kind](*self._alike(operands))
        else:
            readers = ((sql.OF_NUMBERS, self.number), (sql.OF_FLAGS, self.flag), (sql.OF_TEXT, self.text))
            found = next(table[kind](*map(read, operands)) for table, read in readers if kind in table)
        return pc.invert(found) if node.args.get("negate") else found

    def _is_null(self, node: exp.Expr) -> pa.Array:
        if not isinstance(node, exp.Column):
            return self.value(node).is_null()
        column = self._listed(node)
        if pa.types.is_nested(column.array.type):
            return pc.equal(self._size(column), 0.0)
        return (column.presence() if self.typing.use(node) == "presence" else self.text(node)).is_null()

    def _size(self, column: Column) -> pa.Array:
        kind = column.array.type
        if pa.types.is_map(kind):
            cells = column.pairs()[0]
        else:
            cells = column.ids(self.separator) if kind == pa.string() else column.cells()
        return pa.array(cells.lengths, pa.float64())

    def _listed(self, node: exp.Expr) -> Column:
        if not isinstance(node, exp.Column):
            raise RecmillError(f"{self.origin}: size and dot take columns, not {node.sql('spark')}.")
        return self.columns[column_name(node)]

    def _scalar(self, node: exp.Column) -> Column:
        column = self._listed(node)
        if pa.types.is_map(column.array.type):
            column.wrong_type("one value a row")
        if not is_list(column.array.type):
            return column
        cells = column.cells()
        column.refuse_rows(
            cells.lengths > 1, "are lists, where an expression needs one value", "Reduce them with combine."
        )
        return column.holding(Ragged(cells.values, cells.lengths, False))

    def _column(self, node: exp.Column) -> pa.Array:
        column, use = self._scalar(node), self.typing.use(node)
        kind = column.array.type
        if kind == pa.bool_():
            return column.array
        if use == "plain" and (kind == pa.string() or pa.types.is_temporal(kind)):
            return self.text(node)
        return pc.not_equal(column.exact_number(), 0.0) if use == "flag" else column.exact_number()

    def _as_number(self, value: pa.Array, node: exp.Expr) -> pa.Array:
        return Column(node.sql("spark"), value).number() if value.type == pa.string() else value.cast(pa.float64())

    def _alike(self, nodes: list[exp.Expr]) -> list[pa.Array]:
        """Operands in the one type that they are compared or chosen in."""
        values = [self.value(node) for node in nodes]
        values = [pa.nulls(self.rows) if value.null_count == self.rows else value for value in values]
        kinds = {value.type for value in values} - {pa.null()}
        if len(kinds) == 1:
            return [value.cast(*kinds) for value in values]
        if any(node.is_string and not re.match(NUMBER_PATTERN, node.name) for node in nodes):  # as in tab = 'home'
            return list(map(self.text, nodes))
        return [self._as_number(value, node) for value, node in zip(values, nodes, strict=True)]

    def _choice(self, node: exp.Case | exp.If) -> pa.Array:
        branches = node.args.get("ifs") or [node]
        subject = node.this if isinstance(node, exp.Case) else None
        tests = [
            sql.equal(*self._alike([subject, branch.this])) if subject else self.flag(branch.this)
            for branch in branches
        ]
        otherwise = node.args.get("default") or node.args.get("false") or exp.Null()
        *values, rest = self._alike([*(branch.args["true"] for branch in branches), otherwise])
        pairs = reversed(list(zip(tests, values, strict=True)))
        return reduce(lambda rest, pair: pc.if_else(pair[0].fill_null(False), pair[1], rest), pairs, rest)

    def _cast(self, node: exp.Cast) -> pa.Array:
        if bits := _INTEGER_BITS.get(node.to.this):
            return sql.to_integer(np.trunc, bits)(self.number(node.this))
        return {_Type.DOUBLE: self.number, _Type.BOOLEAN: self.flag, _Type.TEXT: self.text}[node.to.this](node.this)

    def _dot(self, left: Column, right: Column) -> pa.Array:
        a, b = left.numbers(self.separator), right.numbers(self.separator)
        both = (a.drop_null().lengths > 0) & (b.drop_null().lengths > 0)
        left.refuse_rows(both & (a.lengths != b.lengths), f"differ in length from {right.name}", "Mend the vectors.")
        a, b = (vector.keep(both[vector.parents]) for vector in (a, b))
        products = pc.multiply(a.values, b.values).to_numpy(zero_copy_only=False)
        return pa.array(np.bincount(a.parents, products, self.rows).astype(np.float64), mask=~both)


def _without_empty(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(text, ""), None, text)
