"""The interface through which a model family adds its own files and checks to an export."""

import pkgutil
from collections.abc import Iterable

import pyarrow as pa

from trainer.batch.timelines.stored_logs import StoredEventLogs
from trainer.config.pipeline import Pipeline
from trainer.export.source import ExportSource
from trainer.families.family import ModelFamily
from trainer.serving.stored.export import Export, RetrievalRecord


class Exporter:
    """Adds files to the dense weights, tables and feature state of every export. Rankers use this class: no files."""

    def retrieval_record(self, pipeline: Pipeline) -> RetrievalRecord | None:
        """Returns the `retrieval` part of the export's record."""
        return None

    def extra_files(self, export: Export, source: ExportSource) -> Iterable[tuple[str, bytes]]:
        """Returns the name and content of each further file. `export` has all the others, and can score."""
        return ()

    def check(self, export: Export, rows: pa.Table, logs: StoredEventLogs) -> dict[str, float]:
        """Checks the extra files on a sample of stored rows. Returns figures to log, or raises."""
        return {}


def exporter_for(family: ModelFamily) -> Exporter:
    """Returns the family's exporter."""
    return pkgutil.resolve_name(family.exporter)()
