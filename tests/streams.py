"""A project with a broker of its own."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from recmill import commands
from tests.project import Project
from trainer.server.model_reloader import ModelReloader
from trainer.serving.deltas import DeltaFile
from trainer.tracking.registry import Registry

# Chunks then depend on the messages alone, and a run publishes just once, at its end.
UNHURRIED = {"wait_seconds": 600, "publish_seconds": 600, "checkpoint": {"every_event_minutes": None}}


class Streamed(Project):
    @classmethod
    def of(cls, project, folder, broker):
        project.copy_to(folder)
        own = cls(folder).configure(**project.sections)
        own.broker = broker
        return own.configure(stream={"brokers": broker.address, "topic": broker.topic, **UNHURRIED})

    def events(self, *days):
        tables = (pq.read_table(self.folder / f"events/{day}/part.parquet") for day in days)
        return pa.concat_tables(tables).sort_by("ts").to_pylist()

    def send(self, rows, partitions=3, timestamp=0):
        self.broker.send(((n % partitions, json.dumps(row).encode()) for n, row in enumerate(rows)), timestamp)

    def stream(self, *overrides, **options):
        return commands.stream(self.load(*overrides), until_caught_up=True, **options)

    def follower(self, devices=None):
        return ModelReloader("models:/test@champion", self.load().tracking_uri, devices, 60)

    def deltas(self, version=None):
        registry = Registry(self.load())
        files = registry.export(registry.version(version) if version else registry.champion()).files
        return [Path(files.location.path, own.name) for own in DeltaFile.among(files.names())]

    def rejects(self):
        folder = self.folder / "store-stream/test/rejects"
        return pq.read_table(folder).sort_by([("partition", "ascending"), ("offset", "ascending")]).to_pylist()

    @property
    def checkpoints(self):
        """For `tests.checkpoints`, the stream's folder in the place of a model's name."""
        (folder,) = self.folder.glob("store-stream/test/checkpoints/*")
        return folder
