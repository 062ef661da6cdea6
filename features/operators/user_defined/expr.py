"""`expr`: a Spark SQL expression over columns and other features."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import pyarrow as pa
from pydantic import model_validator

from features.columns.column import Column
from features.operators.base import Feature
from features.sql.evaluation import evaluate_expression, parse_for_arrow
from features.sql.expression import Expression


class ExprFeature(Feature):
    """The value of an SQL expression. It takes no `input`, because the expression names what it reads.

    The value is a number. With `zch`, a vocabulary or the like, it is an id instead.

    ```yaml
    features:
      discount: {type: expr, expr: "if(list_price > 0, 1 - price / list_price, 0)"}
    ```
    """

    expr: str
    """An expression over columns and other features, in the subset of Spark SQL that also runs without Spark. Division
    by zero gives a missing value.
    """

    type_name = "expr"
    arity = (0, 0)  # the expression names its inputs

    @model_validator(mode="after")
    def _check_reads_a_column(self) -> Self:
        if not self.inputs:
            raise ValueError("expr must read at least one column or feature.")
        return self

    @cached_property
    def expression(self) -> Expression:
        return parse_for_arrow(self.expr, "expr")

    @property
    def inputs(self) -> list[str]:
        return self.expression.columns

    def compute(self, inputs: Sequence[Column]) -> Column:
        columns = dict(zip(self.inputs, inputs, strict=True))
        is_numeric = not self.discrete or bool(self.num_buckets)
        values = evaluate_expression(
            self.expression, columns, len(inputs[0]), "number" if is_numeric else "plain", self.separator
        )
        result = Column(f"({self.expr})", values.cast(pa.string()) if values.type == pa.null() else values)
        return self.numeric_result(values, result) if is_numeric else result
