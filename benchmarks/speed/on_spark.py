"""Raw rows to numbered ids in parquet, four ways. Each keeps one warm local session."""

import atexit
import os
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path

from pyspark.ml.feature import StringIndexer
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from benchmarks.speed.columns import DAY, IDS, NUMBERS, TABLE_ROWS, sections
from features.columns.days import Days
from features.config.pipeline import DataPipeline
from features.config.pipeline_file import DATA_SECTIONS
from features.runtime.console import console
from spark_jobs.feature_job.job import build_days
from spark_jobs.runtime.session import launched_session

ROOMY_HEAP = "6g"
"""For the ways that hold their vocabularies in the JVM. The others have recmill's default."""


@cache
def _session(heap: str | None = None) -> SparkSession:
    os.environ.update({"SPARK_DRIVER_MEMORY": heap} if heap else {})
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(launched_session("local[*]"))


def _write(rows: DataFrame, ids: list[Column], folder: Path) -> None:
    numbers = [F.log1p(name).cast("float").alias(name) for name in NUMBERS]
    rows.select(F.col("label").cast("float"), *numbers, *ids).write.parquet(str(folder / "rows"))


def native(folder: Path, events: Path) -> None:
    """Keeps no map, so ids collide."""
    rows = _session().read.parquet(str(events / DAY))
    ids = [F.pmod(F.xxhash64(name), F.lit(size)).alias(name) for name, size in TABLE_ROWS.items()]
    _write(rows, ids, folder)


def string_indexer(folder: Path, events: Path) -> None:
    """One indexer for all columns, which fits them in one pass."""
    rows, outputs = _session(ROOMY_HEAP).read.parquet(str(events / DAY)), [f"{name}_row" for name in IDS]
    model = StringIndexer(inputCols=list(IDS), outputCols=outputs, handleInvalid="keep").fit(rows)
    _write(model.transform(rows), [F.col(f"{name}_row").cast("int").alias(name) for name in IDS], folder)


def vocabulary_join(folder: Path, events: Path) -> None:
    """Counts all columns in one pass, ranks and stores the ids, and joins each column's by broadcast."""
    spark = _session(ROOMY_HEAP)
    rows, stored = spark.read.parquet(str(events / DAY)), str(folder / "vocabulary")
    counts = rows.select(F.posexplode(F.array(*IDS)).alias("field", "id")).groupBy("field", "id").count()
    rank = F.row_number().over(Window.partitionBy("field").orderBy(F.desc("count"), "id"))
    counts.select("field", "id", rank.alias("row")).write.partitionBy("field").parquet(stored)
    vocabulary = spark.read.parquet(stored)
    for field, name in enumerate(IDS):
        own = vocabulary.where(F.col("field") == field).select(
            F.col("id").alias(name), F.col("row").alias(f"{name}_row")
        )
        rows = rows.join(F.broadcast(own), name, "left")
    _write(rows, [F.coalesce(f"{name}_row", F.lit(0)).alias(name) for name in IDS], folder)


def recmill(folder: Path, events: Path, day: str | None = DAY) -> None:
    console.quiet, content = True, sections(events, folder, {})
    pipeline = DataPipeline.parse({name: content[name] for name in DATA_SECTIONS if name in content})
    build_days(pipeline, Days.parse(day), lambda: nullcontext(_session()))
