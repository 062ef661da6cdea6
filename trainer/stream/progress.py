"""What a stream's checkpoint has beside the model, and where those lie. docs/store.md describes the format."""

import uuid
import zlib
from dataclasses import replace
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from pydantic import Field

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.versioned import Versioned
from trainer.checkpoint.checkpoint import Checkpoint
from trainer.checkpoint.records import CheckpointRecords
from trainer.checkpoint.tensor_files import unreadable_checkpoint
from trainer.config.pipeline import Pipeline
from trainer.config.segments import unseen_segments
from trainer.export.source import ExportSource
from trainer.stream.base import Base, find_base, stream_root

PROGRESS_FILE, WINDOW_FILE, DELIVERED_FILE = "stream.json", "window.parquet", "delivered.parquet"
COUNT_NAMES = ("messages", "trained_rows", "rejected", "passed_over", "duplicates", "late")


class StreamProgress(Versioned):
    """Its counts are since the daily model."""

    tag: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    """The same for as long as the stream resumes."""
    topic: str
    offsets: dict[int, int]
    """Every message before these has been taken in, and none after."""
    time: int
    """The event time reached, in microseconds."""
    days: list[date] = Field([])
    """Those that it has learnt from."""
    counts: dict[str, int] = Field(dict.fromkeys(COUNT_NAMES, 0))
    past: dict[str, tuple[int, int]] = Field({})
    """For each point-in-time feature, how many of its events are settled, and their horizon."""
    forgotten: int = 0
    """The number of the newest request to forget when it began."""
    last_times: list[int] = Field([])

    def reach(self, times: list[np.ndarray]) -> None:
        """Moves `time` on by the median of the newest events, which a stray clock cannot do."""
        if times:
            newest = np.concatenate([self.last_times or [self.time] * 2, *times])
            median = int(np.quantile(newest, 0.5, method="lower"))
            self.time, self.last_times = max(self.time, median), newest[-8:].tolist()


class StreamCheckpoint:
    """The files of a stream's checkpoint."""

    def __init__(self, records: CheckpointRecords, record: Checkpoint) -> None:
        self.record, self.folder = record, records.root / record.folder
        self.progress = StreamProgress.decode(self._read(PROGRESS_FILE), self.folder / PROGRESS_FILE)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load(self._read(name))
        except safetensors.SafetensorError as error:
            raise self._unreadable(name, error) from None

    def table(self, name: str) -> pa.Table:
        try:
            return pq.ParquetFile(pa.BufferReader(self._read(name))).read().combine_chunks()
        except (pa.ArrowException, OSError) as error:
            raise self._unreadable(name, error) from None

    def _read(self, name: str) -> bytes:
        try:
            content = self.folder.retrying((self.folder / name).read)
        except OSError as error:
            raise self._unreadable(name, error) from None
        if name in self.record.checksums and zlib.crc32(content) != self.record.checksums[name]:
            raise self._unreadable(name, "it is damaged, as its checksum is wrong")
        return content

    def _unreadable(self, name: str, reason: Exception | str) -> RecmillError:
        return unreadable_checkpoint(self.folder / name, reason)


def stream_checkpoints(root: Location, base: Base) -> CheckpointRecords:
    return CheckpointRecords(root / "checkpoints" / base.origin.checkpoint.folder)


def stream_export_source(pipeline: Pipeline, checkpoint: str) -> ExportSource:
    """For a full export of what the stream has learnt."""
    base = find_base(pipeline)
    if not (records := stream_checkpoints(stream_root(pipeline), base)).numbers():
        raise RecmillError(f"The stream has no checkpoint on version {base.version.number}. Run recmill stream.")
    saved = records.find(checkpoint, pipeline.train)
    if StreamCheckpoint(records, saved).progress.forgotten != base.suppression.number:
        raise RecmillError(
            "Ids have been forgotten since the stream's checkpoint. Run recmill stream, which begins again."
        )
    filled = [own.day for own in base.origin.holdout]
    return replace(base.origin, checkpoint=saved, holdout=unseen_segments(filled, saved.seen_days), records=records)
