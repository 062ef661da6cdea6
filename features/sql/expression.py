"""Spark SQL expressions over raw columns.

CSV and JSON columns are text, so that ids keep their leading zeros. Spark would compare two of them as text
("9" > "10"), and fail on "7.5" > 7. So each mention of a text column is read as what its place calls for.
"""

import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Literal

import pyarrow as pa
import sqlglot
from sqlglot import exp
from sqlglot.dialects import Spark
from sqlglot.optimizer.annotate_types import annotate_types

ReadAs = Literal["plain", "number", "flag", "presence"]
"""`presence` is text in which `NA` and the like are null."""
Kind = Literal["untyped", "number", "other"]

LONGEST, DEEPEST = 20_000, 100

_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg)
_ORDERING = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between, exp.Greatest, exp.Least)
_EQUALITY = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In, exp.Nullif)
_CHOICES = (exp.Paren, exp.Coalesce, exp.Greatest, exp.Least, exp.Nullif)


class Expression:
    """A parsed expression. Raises ValueError, so that the pipeline file's check reports it."""

    def __init__(self, text: str, origin: str) -> None:
        self.text, self.origin = text, origin
        if len(text) > LONGEST:
            raise ValueError(f"{origin}: an expression may have at most {LONGEST:,} characters.")
        too_deep = ValueError(f"{origin}: an expression may be nested at most {DEEPEST} deep. Cut it into features.")
        try:
            trees = _parse(text)
        except sqlglot.errors.SqlglotError as error:
            if "recursion" in str(error):
                raise too_deep from None
            reason = str(error).splitlines()[0].split(". Line")[0]
            near = getattr(error, "errors", [{}])[0].get("highlight")
            reason = f'it goes wrong near "{near}"' if near else reason
            raise ValueError(f'{origin}: "{text}" is not a Spark SQL expression: {reason}.') from None
        tree = trees[0] if len(trees) == 1 else None
        if not isinstance(tree, exp.Condition | exp.Bracket) or tree.find(exp.Query, exp.Window, exp.Star):
            raise ValueError(f'{origin}: "{text}" must be one expression over the columns of a single row.')
        if _depth(tree) > DEEPEST:
            raise too_deep
        self.tree = tree
        self._mentions = sorted(tree.find_all(exp.Column), key=lambda column: column.parts[0].meta["start"])

    def __reduce__(self) -> tuple[type["Expression"], tuple[str, str]]:
        return Expression, (self.text, self.origin)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(map(column_name, self._mentions)))

    def numeric_columns(self, result: ReadAs) -> set[str]:
        """Those that it reads as numbers if they are text."""
        typing = Typing(dict.fromkeys(self.columns, pa.string()), result)
        return {column_name(mention) for mention in self._mentions if typing.use(mention) in ("number", "flag")}

    def render(
        self,
        types: Mapping[str, pa.DataType],
        result: ReadAs,
        column_sql: Callable[[str, ReadAs], str],
        typed: Collection[str] = (),
    ) -> str:
        """The user's own text, with each column replaced by `column_sql(name, use)`."""
        typing = Typing(types, result, typed)
        pieces, at = [], 0
        for mention in self._mentions:
            pieces += [
                self.text[at : mention.parts[0].meta["start"]],
                column_sql(column_name(mention), typing.use(mention)),
            ]
            at = mention.parts[-1].meta["end"] + 1
        return "".join([*pieces, self.text[at:]])


def _parse(text: str) -> list[exp.Expr | None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 30 * DEEPEST)  # the parser takes some twenty frames for each level
    try:
        return sqlglot.parse(text, read="spark")
    finally:
        sys.setrecursionlimit(limit)


def _depth(tree: exp.Expr) -> int:
    depth, level = 0, [tree]
    while level:
        depth, level = (
            depth + 1,
            [child for node in level if not isinstance(node, exp.Column) for child in node.iter_expressions()],
        )
    return depth


def column_name(column: exp.Column) -> str:
    return ".".join(part.name for part in column.parts)


def _alternatives(node: exp.Expr) -> list[exp.Expr]:
    """The operands of which `node` gives one as its value; none if it is not such a node."""
    if isinstance(node, _CHOICES):
        return list(node.iter_expressions())
    names = ("true", "false") if isinstance(node, exp.If) else ("default",) if isinstance(node, exp.Case) else ()
    return [*node.args.get("ifs", []), *(node.args[name] for name in names if node.args.get(name))]


class Typing:
    """Says how each mention of a column is to be read."""

    def __init__(self, types: Mapping[str, pa.DataType], result: ReadAs, typed: Collection[str] = ()) -> None:
        """`typed` has columns that the pipeline reads as numbers or times somewhere else."""
        self.types, self.result, self.typed = types, result, typed

    def use(self, column: exp.Column) -> ReadAs:
        place, kind = self._place(column), self._kind(column)
        if kind == "untyped" and isinstance(column.parent, exp.Is):
            same = (each for each in column.root().find_all(exp.Column) if column_name(each) == column_name(column))
            if column_name(column) in self.typed or any(self._place(each) != "plain" for each in same):
                return "presence"
        return place if kind == "untyped" or (kind == "number" and place == "flag") else "plain"

    def _place(self, node: exp.Expr) -> ReadAs:
        """What the surroundings of `node` call for."""
        parent = node.parent
        if parent is None:
            return self.result
        if isinstance(parent, exp.And | exp.Or | exp.Not):
            return "flag"
        if isinstance(parent, exp.If) and node is parent.this:
            case = parent.parent
            return self._compared(case) if isinstance(case, exp.Case) and case.this else "flag"
        if isinstance(parent, exp.Case) and node is parent.this:
            return self._compared(parent)
        if isinstance(parent, _ARITHMETIC):
            return "plain" if any(isinstance(o, exp.Interval) for o in parent.iter_expressions()) else "number"
        chosen = _alternatives(parent)
        if not chosen and not isinstance(parent, _ORDERING + _EQUALITY):
            return "plain"
        kind = self._common(chosen or list(parent.iter_expressions()))
        if kind == "number" or (kind == "untyped" and isinstance(parent, _ORDERING)):
            return "number"
        return self._place(parent) if kind == "untyped" and chosen else "plain"

    def _compared(self, case: exp.Case) -> ReadAs:
        return "number" if self._common([case.this, *(i.this for i in case.args["ifs"])]) == "number" else "plain"

    def _common(self, nodes: list[exp.Expr]) -> Kind:
        kinds = set(map(self._kind, (node for node in nodes if not isinstance(node, exp.Null))))
        return "other" if "other" in kinds else "number" if "number" in kinds else "untyped"

    def _kind(self, node: exp.Expr) -> Kind:
        if isinstance(node, exp.Column):
            kind = self.types[column_name(node)]
            numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
            return "untyped" if kind == pa.string() else "number" if numeric else "other"
        if chosen := _alternatives(node):
            return self._common(chosen)
        if isinstance(node, _ARITHMETIC) and not node.find(exp.Interval):
            return "number"
        typed = annotate_types(node.copy(), dialect="spark")
        return "number" if typed.is_type(*exp.DataType.NUMERIC_TYPES) else "other"


def quote_identifier(name: str) -> str:
    bare = re.fullmatch(r"[A-Za-z_]\w*", name) and name.upper() not in Spark.Tokenizer.KEYWORDS
    return name if bare else f"`{name.replace('`', '``')}`"
