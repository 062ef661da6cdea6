"""Spark's share of the rows: joins, `where` and labels.

Moving rows between Python and the JVM is the costliest step, so only the columns that these need go through it.
Each row carries its split and its ordinal there, by which later passes find the rest of it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

import pyarrow as pa
from pyspark import Accumulator
from pyspark.errors import PySparkException
from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from features.columns.days import Days, day_from_number, day_to_number
from features.config.pipeline import DataPipeline
from features.engine.input_table import InputTable
from features.io.chunk import FileChunk
from features.io.splits import FileSplit, InputFile, split_files
from features.runtime.errors import RecmillError
from features.sql.expression import Expression
from features.store.suppression import SuppressionList
from spark_jobs.ingest.deduplication import Deduplication
from spark_jobs.ingest.event_reader import INDEX_SCHEMA, EventReader
from spark_jobs.ingest.rejects import RejectLog
from spark_jobs.ingest.side_join import SideJoin
from spark_jobs.ingest.sql_columns import SqlColumns
from spark_jobs.planning.build_plan import PassPlan
from spark_jobs.runtime import tasks
from spark_jobs.runtime.session import plain_spark_message

_PLAIN = (pa.bool_(), pa.float32(), pa.float64())


@dataclass(frozen=True)
class DirectReader:
    """With no join or `where`, and labels that are plain columns, Spark has no share, and a file is read only once."""

    reader: EventReader
    labels: list[str]
    """The alias of each."""
    tasks: int

    def read(self, number: int, split: FileSplit, columns: Sequence[str]) -> Iterator[tuple[FileChunk, pa.Table]]:
        """Each chunk, and what `Selection.rows` would have for it."""
        try:
            for chunk, placed in self.reader.with_chunks(number, split, columns):
                chosen = placed.select(INDEX_SCHEMA.names).cast(INDEX_SCHEMA)
                for index, alias in enumerate(self.labels):
                    chosen = chosen.append_column(f"_{index}", placed[alias].cast(pa.float64(), safe=False))
                yield chunk, chosen
        except RecmillError:
            # A file that gives no row need not have the features' columns.
            if any(map(len, self.reader(number, split))):
                raise


@dataclass(frozen=True)
class RowSelection:
    rows: DataFrame
    """`PLACE`, the labels, then the joined columns; each split's rows together and in order."""
    events: InputTable
    joined: Mapping[str, InputTable]
    """The joined columns, each with its side table."""
    label_numbers: list[str]
    counts: Accumulator[dict[int, Counter[date]]]
    direct: "DirectReader | None"
    item_columns: list[str]
    """What the catalogue keeps of an item's last event: its id, and what no side table gives of its features."""
    suppression: SuppressionList
    deliveries: Deduplication | None

    def source_rows(self) -> Counter[date]:
        """Each day's rows before `where`, known once `rows` has been computed."""
        return sum(self.counts.value.values(), Counter())

    def files_by_day(self) -> dict[date, list[InputFile]]:
        """The files that have rows of each day, likewise."""
        splits, found = self.events.splits, dict[date, dict[str, InputFile]]()
        for number, days in sorted(self.counts.value.items()):
            for day in days:
                found.setdefault(day, {})[splits[number].file.name] = splits[number].file
        return {day: list(files.values()) for day, files in found.items()}

    def until(self, day: date) -> "RowSelection":
        return replace(self, rows=self.rows.where(F.col("day") <= day_to_number(day)), direct=None)

    def day_rows(self) -> dict[date, int]:
        """Each day's rows, in date order. This runs a job."""
        return dict(
            sorted(
                (day_from_number(day), rows)
                for day, rows in self.rows.groupBy("day").count().collect()
                if day is not None
            )
        )


def select_rows(
    spark: SparkSession,
    pipeline: DataPipeline,
    plan: PassPlan,
    events: InputTable,
    sides: list[SideJoin],
    log: RejectLog | None,
    suppression: SuppressionList,
    days_before: Sequence[InputFile] = (),
) -> RowSelection:
    """`days_before` are the files in which a redelivered event's first copy may be too."""
    views, sources = SqlColumns(pipeline.typed_columns()), [events, *(side.source for side in sides)]
    types = {name: kind for source in sources for name, kind in source.types.items()}

    where, labels = pipeline.expressions()
    rendered = {label: views.render(label, types, "number", events.names) for label in labels.values()}
    rendered |= {where: views.render(where, types, "flag")} if where else {}
    needed = {
        *pipeline.inputs(),
        *pipeline.source.keep,
        *(name for own in pipeline.outcomes.values() for name in own.key),
    }
    joined = {name: side for side in sources[1:] for name in side.types if name in needed}
    outputs = [F.col(views.alias(name, "plain")) for name in joined]
    keys = [[views.alias(name, "id") for name in join.key] for join in pipeline.source.joins]
    if foreign := [name for name in pipeline.unique if name not in events.names]:
        raise RecmillError(f'unique: "{foreign[0]}" is a column of a side table, and must be one of the events.')
    unique = [views.alias(name, "id") for name in pipeline.unique]
    dropped = {views.alias(name, "id"): own for name, own in suppression.columns(pipeline).items()}
    sample = pipeline.source.sample
    sampled = _key_of(views.alias(sample.by, "id")) <= sample.last_key if sample and sample.by else None

    counts, task_count = (
        tasks.dict_accumulator(spark),
        min(len(events.splits), tasks.count_for_bytes(spark, events.size)),
    )
    read = EventReader(pipeline.source, plan.days, plan.done, events.for_tasks(), views, counts, log)
    rows = tasks.map_items(spark, events.splits, task_count, read, pa.schema([*INDEX_SCHEMA, *views.fields(events)]))
    before = _ids_in(spark, read, pipeline.unique, unique, days_before) if unique and days_before else None
    deliveries = Deduplication.of(rows, before, unique, pipeline.source.by_folder) if unique else None
    rows = deliveries.first if deliveries else rows
    for side, key in zip(sides, keys, strict=True):
        rows = side.attach(rows, key, views)
    rows = rows if sampled is None else rows.where(sampled)
    for alias, own in dropped.items():
        listed = F.broadcast(spark.createDataFrame(pa.table({"__forgotten": own})))
        rows = rows.join(listed, _key_of(alias) == F.col("__forgotten"), "left_anti")

    def checked(expression: Expression, kind: str) -> SparkColumn:
        try:
            column = F.expr(rendered[expression]).cast(kind)
            rows.where(column.isNotNull())  # refuses an aggregate, too
        except PySparkException as error:
            raise RecmillError(f"{expression.origin}: {views.restore_names(plain_spark_message(error))}") from None
        return column

    chosen = [*map(F.col, INDEX_SCHEMA.names), *(checked(label, "double") for label in labels.values()), *outputs]
    rows = rows.where(checked(where, "boolean")) if where else rows
    rows = rows.select(*chosen).toDF(*INDEX_SCHEMA.names, *(f"_{n}" for n in range(len(chosen) - len(INDEX_SCHEMA))))
    if unique or any(side.shuffled for side in sides):
        rows = rows.repartition(task_count, "split").sortWithinPartitions("split", "ordinal")
    numeric = {own.name for own in views.fields(events) if pa.types.is_integer(own.type) or own.type in _PLAIN}
    aliases = [rendered[label] for label in labels.values()]
    # If few of the rows may be wanted, it is quicker to read their times alone first.
    all_wanted = plan.dated or not (plan.days or plan.done)
    is_direct = (
        all_wanted
        and sampled is None
        and not (where or sides or pipeline.past or unique or dropped)
        and numeric.issuperset(aliases)
    )
    label_numbers = [name for name, form in views.aliases if form == "label number"]
    direct = DirectReader(read, aliases, task_count) if is_direct else None
    item_columns = pipeline.catalogue.columns(pipeline, sides) if pipeline.catalogue else []
    return RowSelection(rows, events, joined, label_numbers, counts, direct, item_columns, suppression, deliveries)


def _key_of(alias: str) -> SparkColumn:
    return F.when(F.col(alias).isNotNull(), F.xxhash64(alias).bitwiseAND(2**63 - 1))


def _ids_in(
    spark: SparkSession, read: EventReader, names: list[str], aliases: list[str], files: Sequence[InputFile]
) -> DataFrame:
    """A bad row there is for its own day to refuse."""
    views, events = SqlColumns(()), replace(read.events, tolerant=True)
    views.aliases = {(name, "id"): alias for name, alias in zip(names, aliases, strict=True)}
    read = replace(
        read, days=Days(), done=frozenset(), events=events, views=views, counts=tasks.dict_accumulator(spark), log=None
    )
    count = tasks.count_for_bytes(spark, sum(file.size for file in files))
    return tasks.map_items(spark, split_files(files), count, read, pa.schema([*INDEX_SCHEMA, *views.fields(events)]))
