"""`unique:`: of the events with one id, only the first counts. A redelivery may land in the next day's folder."""

from collections import Counter
from dataclasses import dataclass
from datetime import date

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from features.columns.days import day_from_number

REPEATED = "__repeated"


@dataclass(frozen=True)
class Deduplication:
    marked: DataFrame

    @classmethod
    def of(cls, rows: DataFrame, days_before: DataFrame | None, key: list[str], by_folder: bool) -> "Deduplication":
        """`days_before` has the ids in the folders before those of `rows`. Otherwise a copy has the same day."""
        every = rows.unionByName(days_before.withColumn("split", F.lit(-1)), True) if days_before is not None else rows
        keyed = F.expr(" and ".join(f"{name} is not null" for name in key))
        # Events without an id would all meet in one task.
        apart = F.when(~keyed, F.struct("split", "ordinal"))
        earlier = F.lag("day").over(Window.partitionBy(*key, apart).orderBy("day", "split", "ordinal"))
        repeated = F.coalesce(keyed & (earlier >= F.col("day") - int(by_folder)), F.lit(False))
        return cls(every.withColumn(REPEATED, repeated).where(F.col("split") >= 0))

    @property
    def first(self) -> DataFrame:
        return self.marked.where(~F.col(REPEATED)).drop(REPEATED)

    def repeats(self) -> Counter[date]:
        """This runs a job."""
        return Counter(
            {day_from_number(day): rows for day, rows in self.marked.where(REPEATED).groupBy("day").count().collect()}
        )
