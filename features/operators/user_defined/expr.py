"""`expr`: a Spark SQL expression over columns and other features."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

import pyarrow as pa
from pydantic import model_validator

from features.columns.column import Column
from features.operators.base import Feature
from features.sql.evaluation import evaluate_expression, parse_for_arrow
from features.sql.expression import Expression


class ExprFeature(Feature):
    expr: str

    arity: ClassVar[tuple[int, int]] = (0, 0)

    @model_validator(mode="after")
    def _reads_something(self) -> Self:
        if not self.inputs:
            raise ValueError("expr names no column.")
        return self

    @cached_property
    def expression(self) -> Expression:
        return parse_for_arrow(self.expr, "expr")

    @property
    def inputs(self) -> list[str]:
        return self.expression.columns

    def compute(self, inputs: Sequence[Column]) -> Column:
        columns, as_ids = dict(zip(self.inputs, inputs, strict=True)), self.discrete and not self.num_buckets
        values = evaluate_expression(
            self.expression, columns, len(inputs[0]), "plain" if as_ids else "number", self.separator
        )
        result = Column(f"({self.expr})", values.cast(pa.string()) if values.type == pa.null() else values)
        return result if as_ids else self.made_of(values, result)
