"""What `recmill check` needs of Spark, when a pipeline has SQL or a source that only Spark understands."""

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from features.columns.column import Column
from features.runtime.errors import RecmillError
from features.sql.expression import Expression
from features.sql.type_inference import ReadAs
from spark_jobs.ingest.sql_columns import SqlColumns
from spark_jobs.runtime.session import plain_spark_message


def evaluate_in_spark(
    spark: SparkSession, expression: Expression, columns: dict[str, Column], rows: int, result: ReadAs, typed: set[str]
) -> pa.Array:
    """As `features.sql.evaluation.evaluate` does, for all of Spark SQL."""
    views, types = SqlColumns(typed), {name: column.array.type for name, column in columns.items()}
    sql = views.render(expression, types, result)
    given = {
        alias: views.view(columns[name], form, lambda column: column.array)
        for (name, form), alias in views.aliases.items()
    }
    frame = spark.createDataFrame(pa.table(given | {"__row": range(rows)}))
    try:
        chosen = frame.select(F.expr(sql).cast("boolean" if result == "flag" else "double"))
    except PySparkException as error:
        raise RecmillError(f"{expression.origin}: {views.restore_names(plain_spark_message(error))}") from None
    return chosen.toArrow()[0].combine_chunks()
