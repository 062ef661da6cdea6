"""Infers the type in which an expression reads each mention of a column.

CSV and JSON columns are text, so that ids keep their leading zeros. Spark would compare two of them as text
("9" > "10"), and fail on "7.5" > 7. So each mention of a text column is read as what its context calls for.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
from sqlglot import exp
from sqlglot.optimizer.annotate_types import annotate_types

ReadAs = Literal["plain", "number", "flag", "presence"]
"""How a column is read. plain: as stored. number: as a double. flag: as a boolean. presence: as text in which `NA` and
the like are null."""
_Kind = Literal["untyped", "number", "other"]
"""A node is `untyped` if its value is that of a text column, which may hold numbers."""

_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg)
_ORDERING = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between, exp.Greatest, exp.Least)
_EQUALITY = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In, exp.Nullif)
_CHOICES = (exp.Paren, exp.Coalesce, exp.Greatest, exp.Least, exp.Nullif)


def column_name(column: exp.Column) -> str:
    """The column's full name, such as `item.price`."""
    return ".".join(part.name for part in column.parts)


@dataclass(frozen=True)
class TypeInference:
    """Decides how to read the columns of one expression, given their stored `types` and the type of its `result`."""

    types: Mapping[str, pa.DataType]
    result: ReadAs
    typed: Collection[str] = ()
    """The columns that the pipeline reads as numbers or times somewhere else."""

    def read_as(self, column: exp.Column) -> ReadAs:
        """How to read this mention of a column. Another mention of the same column may be read otherwise."""
        expected = self._expected_by_parent(column)
        kind = self._kind(column)
        if kind == "untyped" and isinstance(column.parent, exp.Is) and self._is_converted_elsewhere(column):
            return "presence"
        return expected if kind == "untyped" or (kind == "number" and expected == "flag") else "plain"

    def _is_converted_elsewhere(self, column: exp.Column) -> bool:
        name = column_name(column)
        mentions = (mention for mention in column.root().find_all(exp.Column) if column_name(mention) == name)
        return name in self.typed or any(self._expected_by_parent(mention) != "plain" for mention in mentions)

    def _expected_by_parent(self, node: exp.Expr) -> ReadAs:
        parent = node.parent
        if parent is None:
            return self.result
        if isinstance(parent, exp.And | exp.Or | exp.Not):
            return "flag"
        if isinstance(parent, exp.If) and node is parent.this:
            case = parent.parent
            return self._expected_by_case(case) if isinstance(case, exp.Case) and case.this else "flag"
        if isinstance(parent, exp.Case) and node is parent.this:
            return self._expected_by_case(parent)
        if isinstance(parent, _ARITHMETIC):
            has_interval = any(isinstance(operand, exp.Interval) for operand in parent.iter_expressions())
            return "plain" if has_interval else "number"
        alternatives = _alternatives(parent)
        if not alternatives and not isinstance(parent, _ORDERING + _EQUALITY):
            return "plain"
        kind = self._common_kind(alternatives or list(parent.iter_expressions()))
        if kind == "number" or (kind == "untyped" and isinstance(parent, _ORDERING)):
            return "number"
        return self._expected_by_parent(parent) if kind == "untyped" and alternatives else "plain"

    def _expected_by_case(self, case: exp.Case) -> ReadAs:
        """The type in which `CASE x WHEN a … WHEN b …` compares x with a and b."""
        compared = [case.this, *(branch.this for branch in case.args["ifs"])]
        return "number" if self._common_kind(compared) == "number" else "plain"

    def _common_kind(self, nodes: list[exp.Expr]) -> _Kind:
        kinds = {self._kind(node) for node in nodes if not isinstance(node, exp.Null)}
        if "other" in kinds:
            return "other"
        return "number" if "number" in kinds else "untyped"

    def _kind(self, node: exp.Expr) -> _Kind:
        if isinstance(node, exp.Column):
            stored = self.types[column_name(node)]
            if stored == pa.string():
                return "untyped"
            is_numeric = pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_decimal(stored)
            return "number" if is_numeric else "other"
        if alternatives := _alternatives(node):
            return self._common_kind(alternatives)
        if isinstance(node, _ARITHMETIC) and not node.find(exp.Interval):
            return "number"
        annotated = annotate_types(node.copy(), dialect="spark")
        return "number" if annotated.is_type(*exp.DataType.NUMERIC_TYPES) else "other"


def _alternatives(node: exp.Expr) -> list[exp.Expr]:
    """Returns the operands among which `node` chooses its value, as `coalesce` and `if` do. Other nodes have none."""
    if isinstance(node, _CHOICES):
        return list(node.iter_expressions())
    if isinstance(node, exp.If):
        return list(filter(None, [node.args.get("true"), node.args.get("false")]))
    if isinstance(node, exp.Case):
        return list(filter(None, [*node.args["ifs"], node.args.get("default")]))
    return []
