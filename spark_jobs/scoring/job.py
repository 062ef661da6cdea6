"""Scores days of the store on Spark's executors.

Partitions hold each row's point-in-time values as they were at its own time. So any day can be scored, with no leak.
"""

import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from features.columns.times import Days, describe_days
from features.config.pipeline import DataPipeline
from features.engine.feature_engine import row_of_missing_values, with_constant_columns
from features.io.locations import Location
from features.io.user_tables import with_scores
from features.runtime.console import plural, say
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.maintenance.orphan_files import SCORE_STAGING_PREFIX, is_abandoned, score_staging_folders
from features.store.manifest import ROW_ID, TIME, DataFile, Manifest, Versioned
from features.store.store import Store
from spark_jobs.runtime import tasks
from spark_jobs.runtime.session import OpenSession, configured
from spark_jobs.scoring.pyfunc_model import PinnedModel

RECORD = "_scores.json"


class ScoresRecord(Versioned):
    """Written last, in a day's folder."""

    model: str
    basis: str
    """A digest of the model's place and the day's rows."""
    rows: int
    files: list[str]


def score_days(
    pipeline: DataPipeline,
    days: Days,
    open_session: OpenSession,
    tracking_uri: str,
    uri: str | None,
    output: str | None,
    keep: bool = False,
) -> dict[str, Any]:
    """Those without scores, or rebuilt since. Unless `keep`, also given days that another model has scored."""
    store = Store(pipeline.store)
    root, manifests = Location.of(output) if output else store.root / "scores", store.manifests()
    if (root.path + "/").startswith(store.root.path + "/") and root.path != (store.root / "scores").path:
        raise RecmillError(f"--output {root} is inside the store. Name another folder.")
    filled = [manifest for day, manifest in manifests.items() if day in days and manifest.rows]
    if not filled and not any(day in days for day in manifests):
        raise RecmillError(f"The store has no rows for {days}. Build them with recmill fg.")
    model = PinnedModel.of(uri or f"models:/{pipeline.name}@champion", tracking_uri)
    due = [manifest for manifest in filled if _is_due(root, manifest, model, bool(days) and not keep)]
    rows = sum(each.rows for each in due)
    result = {"days": [str(each.day) for each in due], "rows": rows, "model": model.uri, "output": str(root)}
    if not due:
        say(f"Nothing to score: {root} is up to date.")
        return result

    job, files = uuid.uuid4().hex[:12], [(manifest, file) for manifest in due for file in manifest.files]
    staging = root / f"{SCORE_STAGING_PREFIX}{job}"

    def score(number: int, item: tuple[Manifest, DataFile]) -> Iterator[pa.Table]:
        yield tasks.pickle_result((item[0].day, _score_file(store, *item, model, job, staging)))

    say(f"Scoring {describe_days([each.day for each in due])} with {model.uri}.")
    for leftover in filter(is_abandoned, score_staging_folders(root)):
        leftover.remove()
    staging.make_folder()
    try:
        with open_session() as spark, configured(spark, pipeline.source.timezone):
            count = tasks.count_for_bytes(spark, sum(file.bytes for _, file in files))
            written = tasks.collect_results(tasks.map_items(spark, files, count, score, tasks.RESULT_SCHEMA))
        if {name for _, name in written} - {info.base_name for info in staging.children()}:
            raise RecmillError(f"{staging} was removed under this job, as recmill forget does. Run it again.")
        for manifest in due:
            _commit(root, manifest, model, [staging / name for day, name in written if day == manifest.day], job)
    finally:
        staging.remove()
    say(f"Scored {plural(rows, 'row')} into {root}.")
    return result


def _folder(root: Location, day: date) -> Location:
    return root / f"dt={day}"


def _basis(manifest: Manifest, model: PinnedModel) -> str:
    return f"{manifest.content_fingerprint}-{fingerprint(model.files)}"


def _is_due(root: Location, manifest: Manifest, model: PinnedModel, named: bool) -> bool:
    with suppress(FileNotFoundError):
        done = ScoresRecord.read(_folder(root, manifest.day) / RECORD).basis
        return done != _basis(manifest, model) if named else not done.startswith(manifest.content_fingerprint)
    return True


def _score_file(
    store: Store, manifest: Manifest, file: DataFile, model: PinnedModel, job: str, staging: Location
) -> str:
    scorer, day = model.scorer(job), manifest.day
    if changes := manifest.lacks(scorer.export.scoring_definitions):
        raise RecmillError(f"{day} was not built with the {', '.join(changes)} of {model.uri}, so it cannot score it.")
    kept = [ROW_ID, TIME, *(name for name, own in manifest.columns.items() if own.encoding in ("label", "raw"))]
    needed = [name for name in scorer.stored_columns() if name in manifest.columns and name not in kept]
    logs = scorer.logs(store, manifest)
    missing = row_of_missing_values(
        scorer.features, [n for n in scorer.features.absent_on(day) if n in scorer.features.stored]
    )
    name = f"{uuid.uuid4().hex}.parquet"  # each attempt of a task has a file of its own
    with (staging / name).create() as stream:
        writer = None
        for group in range(len(file.row_groups)):
            rows = store.read_row_group(day, file, group, [*kept, *needed])
            scored = with_scores(rows.select(kept), scorer.predict_stored(with_constant_columns(rows, missing), logs))
            writer = writer or pq.ParquetWriter(stream, scored.schema)
            writer.write_table(scored)
        if writer:
            writer.close()
    return name


def _commit(root: Location, manifest: Manifest, model: PinnedModel, staged: list[Location], job: str) -> None:
    """The day has no record while its files change, so a job that dies here leaves it to be scored again."""
    folder, names = _folder(root, manifest.day), [f"part-{number:05d}-{job}.parquet" for number in range(len(staged))]
    folder.make_folder()
    (folder / RECORD).remove()
    for info in folder.all_children():
        if re.fullmatch(r"part-\d{5}-[0-9a-f]{12}\.parquet", info.base_name):
            (folder / info.base_name).remove()
    for file, name in zip(staged, names, strict=True):
        file.filesystem.move(file.path, (folder / name).path)
    record = ScoresRecord(model=model.uri, basis=_basis(manifest, model), rows=manifest.rows, files=names)
    (folder / RECORD).publish(record.encode())
