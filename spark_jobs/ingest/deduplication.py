"""Implements `unique:`: only the first event with a given id counts. A redelivery may be in the next day's folder."""

from collections import Counter
from datetime import date

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from features.columns.days import day_from_number

IS_DUPLICATE = "__duplicate"


class Deduplication:
    """Marks each row whose id has come before, on the same day or the one before it."""

    def __init__(self, rows: DataFrame, previous_ids: DataFrame | None, id_columns: list[str], by_folder: bool):
        """`previous_ids` has the ids in the folders just before those of `rows`.

        Without `by_folder` a row's time decides its day, so all copies of an event are on the same day.
        """
        if previous_ids is not None:  # split -1 marks rows that serve only for the comparison
            rows = rows.unionByName(previous_ids.withColumn("split", F.lit(-1)), allowMissingColumns=True)
        has_id = F.expr(" and ".join(f"{name} is not null" for name in id_columns))
        # Events without an id would all meet in one task, so each gets a window of its own.
        separate_window = F.when(~has_id, F.struct("split", "ordinal"))
        window = Window.partitionBy(*id_columns, separate_window).orderBy("day", "split", "ordinal")
        max_days_apart = 1 if by_folder else 0
        is_duplicate = F.coalesce(has_id & (F.lag("day").over(window) >= F.col("day") - max_days_apart), F.lit(False))
        self._marked = rows.withColumn(IS_DUPLICATE, is_duplicate).where(F.col("split") >= 0)

    @property
    def unique_rows(self) -> DataFrame:
        """The rows without their duplicates."""
        return self._marked.where(~F.col(IS_DUPLICATE)).drop(IS_DUPLICATE)

    def count_duplicates(self) -> Counter[date]:
        """Returns how many rows of each day were dropped. This runs a Spark job."""
        counts = self._marked.where(IS_DUPLICATE).groupBy("day").count().collect()
        return Counter({day_from_number(day): count for day, count in counts})
