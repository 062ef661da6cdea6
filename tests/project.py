"""A folder with a pipeline file, as a user would have it."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
import yaml

from features.columns.days import Days
from features.store.store import Store
from features.store.zch_maps import MapFiles
from recmill import commands
from recmill.housekeeping import collect_garbage
from recmill.status import store_status

DAY1, DAY2, DAY3, DAY4 = "2025-03-01", "2025-03-02", "2025-03-03", "2025-03-04"
MIDNIGHT = 1_740_787_200  # of DAY1, in UTC
DAY_ROWS = 1503  # in each day of the store that the trainer's tests share


def nth(number):
    """The day that many after DAY1."""
    return str(date.fromisoformat(DAY1) + timedelta(number))


def key(text):
    return xxhash.xxh64_intdigest(str(text).encode(), 42) & (2**63 - 1)


def recmill_command(*arguments, **options):
    command = [sys.executable, "-P", "-m", "recmill", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


@contextmanager
def interrupted_at(monkeypatch, day):
    """The job within stops just before it commits this day."""

    def commit(store, manifest, real=Store.commit):
        if str(manifest.day) == day:
            raise KeyboardInterrupt
        real(store, manifest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "commit", commit)
        yield


def spark_environment():
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    private_java = Path(sys.prefix, "jdk/lib/jvm")
    return environment | ({"JAVA_HOME": str(private_java)} if private_java.exists() else {})


def spark_submit(folder, master, *arguments):
    command = ["spark-submit", "--master", master, "--conf", "spark.ui.enabled=false", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=spark_environment(), capture_output=True, text=True, timeout=600)


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.path = self.folder / "pipeline.yaml"
        self.sections = {
            "name": "test",
            "source": {"path": "events/{dt}"},
            "labels": {"click": "clicked"},
            "features": {"user": {"type": "id", "zch": {"size": 64}}},
            "model": {"type": "deepfm"},
            "tracking": {"report": False},  # drawing takes longer than most of these models' training
        }
        self.configure()

    def configure(self, **sections):
        self.sections |= sections
        self.path.write_text(yaml.safe_dump(self.sections, sort_keys=False))
        return self

    def copy_to(self, folder):
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        return Project(folder).configure(**self.sections)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            pq.write_table(pa.table(content), path)
        return path

    def day(self, day, **columns):
        rows = len(next(iter(columns.values())))
        return self.write(f"events/{day}/part.parquet", {"clicked": [n % 2 for n in range(rows)]} | columns)

    def load(self, *overrides):
        return commands.load(self.path, overrides)

    def fg(self, *overrides, rebuild=False, refit=False, dry_run=False, **days):
        return commands.fg(self.load(*overrides), Days.parse(**days), rebuild, refit, dry_run=dry_run)

    def train(self, *overrides, day=None, start=None, end=None, **options):
        return commands.train(self.load(*overrides), Days.parse(day, start, end), **options)

    def evaluate(self, *overrides, checkpoint=None, model=None, **days):
        return commands.evaluate(self.load(*overrides), Days.parse(**days), checkpoint, model)

    def gc(self, *overrides, dry_run=False):
        return collect_garbage(self.load(*overrides), dry_run)

    def status(self, *overrides, **days):
        return store_status(self.load(*overrides), Days.parse(**days))

    @property
    def store(self):
        return Store(str(self.folder / "store"))

    def manifest(self, day):
        return self.store.manifests()[date.fromisoformat(day)]

    def owners(self, day, table):
        return MapFiles(self.store.root, table).owners(self.manifest(day).maps[table])

    def rows(self, day=None):
        """What a plain parquet reader sees."""
        return pq.read_table(self.folder / "store" / "features" / (f"dt={day}" if day else "")).to_pydict()

    def snapshot(self):
        root = self.folder / "store"
        return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")} if root.exists() else None

    def holdout_scores(self, result):
        (path,) = self.folder.glob(f"mlartifacts/*/{result['run_id']}/artifacts/holdout_scores.parquet")
        return pq.read_table(path)
