"""Keeps two pipelines with different sources out of one store, where each would train on the other's rows."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path

from features.config.pipeline import DataPipeline
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.manifest import BuilderRecord, Manifest


def describe_builder(pipeline: DataPipeline) -> BuilderRecord:
    """Returns the record by which a manifest identifies the pipeline that built it."""
    source, file = pipeline.source, pipeline.file
    path = source.path and source.path.partition("?")[0]  # a signed URL's query changes by the day
    if path and file and Path(path).is_relative_to(file.parent):  # so that the project's folder may move
        path = str(Path(path).relative_to(file.parent))
    source_digest = fingerprint([path, source.table, None if path or source.table else source.options])
    return BuilderRecord(name=pipeline.built_by or pipeline.name, file=file.name if file else "", source=source_digest)


def last_builder(manifests: Mapping[date, Manifest]) -> BuilderRecord | None:
    """Returns the builder of the day that was committed last, or None if no day names one."""
    jobs = [manifest.job for manifest in manifests.values() if manifest.job.builder]
    return max(jobs, key=lambda job: job.serial).builder if jobs else None


def require_same_source(pipeline: DataPipeline, manifests: Mapping[date, Manifest]) -> None:
    """Raises RecmillError if the store was built by another pipeline and also from another source.

    One difference alone is allowed: a source may move, and other pipelines may build the same source's days.
    """
    builder = describe_builder(pipeline)
    last = last_builder(manifests)
    if last and last.source != builder.source and (last.name, last.file) != (builder.name, builder.file):
        raise foreign_store_error(pipeline, f"{last.name} ({last.file})")


def foreign_store_error(pipeline: DataPipeline, owner: str) -> RecmillError:
    """Returns the error for a store that belongs to the pipeline `owner`."""
    return RecmillError(
        f"store: {pipeline.store} has the days of the pipeline {owner}, which reads another source. Give this pipeline "
        f"a store of its own, such as `store: store-{pipeline.name}`. If it is the same source, which has moved, build "
        "a day of it with that pipeline first."
    )
