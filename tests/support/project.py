"""`Project`: a folder with a pipeline file and raw events, as a user would have it, and the commands to run on it."""

import shutil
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
from recmill.api import commands
from recmill.api.gc import collect_garbage
from recmill.api.status import store_status

DAY1, DAY2, DAY3, DAY4 = "2025-03-01", "2025-03-02", "2025-03-03", "2025-03-04"
DAY1_START = 1_740_787_200  # the start of DAY1 in UTC, in seconds since 1970


def nth_day(days_later):
    """Returns the date that many days after DAY1, as text. It counts from 0: `nth_day(3)` is DAY4."""
    return str(date.fromisoformat(DAY1) + timedelta(days_later))


def hash_key(value):
    """The 63-bit key that the store keeps for an id, computed without recmill's code."""
    return xxhash.xxh64_intdigest(str(value).encode(), 42) & (2**63 - 1)


@contextmanager
def interrupted_before_commit(monkeypatch, day):
    """Stops the feature job in the block with a KeyboardInterrupt, just before it commits `day`."""
    real_commit = Store.commit

    def commit(store, manifest):
        if str(manifest.day) == day:
            raise KeyboardInterrupt
        real_commit(store, manifest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "commit", commit)
        yield


class Project:
    """A test's project folder. Without `sections`, a minimal pipeline.yaml is written into the folder.

    With `sections`, nothing is written: they describe the pipeline file that the folder already has.
    The methods named after commands run them in this process, and return what `--json` prints. Their positional
    arguments are overrides, as for `--set`.
    """

    def __init__(self, folder, sections=None):
        self.folder = Path(folder)
        self.path = self.folder / "pipeline.yaml"
        self.sections = sections or {
            "name": "test",
            "source": {"path": "events/{dt}"},
            "labels": {"click": "clicked"},
            "features": {"user": {"type": "id", "zch": {"size": 64}}},
            "model": {"type": "deepfm"},
            "tracking": {"report": False},  # drawing takes longer than most of these models' training
        }
        if sections is None:
            self.configure()

    @classmethod
    def from_folder(cls, folder):
        """Opens a project that has its pipeline file already."""
        return cls(folder, yaml.safe_load(Path(folder, "pipeline.yaml").read_text()))

    def configure(self, **sections):
        """Replaces whole top-level sections of the pipeline file. Returns the project."""
        self.sections |= sections
        self.path.write_text(yaml.safe_dump(self.sections, sort_keys=False))
        return self

    def copy_to(self, folder):
        """Copies the whole project, with its store, into `folder` and returns the copy."""
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        return Project(folder).configure(**self.sections)

    def write(self, name, content):
        """Writes text or bytes as they are, and a table or a dict of columns as parquet. Returns the path."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_bytes(content.encode())
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            pq.write_table(pa.table(content), path)
        return path

    def write_events(self, day, **columns):
        """Writes a day of raw events. Unless `clicked` is given, every second row is a click."""
        row_count = len(next(iter(columns.values())))
        return self.write(f"events/{day}/part.parquet", {"clicked": [row % 2 for row in range(row_count)]} | columns)

    def load(self, *overrides):
        """Returns the parsed pipeline file, with the overrides applied."""
        return commands.load_pipeline(self.path, overrides)

    def fg(self, *overrides, rebuild=False, refit=False, dry_run=False, **days):
        return commands.fg(self.load(*overrides), Days.parse(**days), rebuild, refit, dry_run=dry_run)

    def train(self, *overrides, day=None, start=None, end=None, **options):
        return commands.train(self.load(*overrides), Days.parse(day, start, end), **options)

    def fit(self, *overrides, day=None, start=None, end=None, scores_file=None, **start_options):
        """Trains, checkpoints and scores the holdout as `train` does on one rank, but with no export and no MLflow.

        The result has no `run_id`, `version`, `export` or `held`, and none of the null metrics that publishing adds.
        `scores_file` gets the holdout's scores as parquet.
        """
        from trainer.jobs.fit import fit
        from trainer.planning.start import StartOptions

        days = Days.parse(day, start, end)
        return fit(self.load(*overrides), days, StartOptions(**start_options), scores_file).as_json()

    def fit_and_score(self, *overrides, **options):
        """Runs `fit`, and returns its result and the table of the holdout's scores."""
        scores_file = self.folder / "holdout_scores.parquet"
        return self.fit(*overrides, scores_file=scores_file, **options), pq.read_table(scores_file)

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

    def zch_row_keys(self, day, table):
        """Returns the ZCH map of `table` at the end of `day`: an array with the key of each embedding row."""
        return MapFiles(self.store.root, table).read_row_keys(self.manifest(day).maps[table])

    def stored_columns(self, day=None):
        """Returns the stored features of one day, or of all days, as a list of values by column name.

        It uses a plain parquet reader, not recmill's code.
        """
        folder = self.folder / "store" / "features"
        return pq.read_table(folder / f"dt={day}" if day else folder).to_pydict()

    def store_snapshot(self):
        """Returns the bytes of every path in the store (False for a folder), or None if there is no store."""
        root = self.folder / "store"
        if not root.exists():
            return None
        return {path: path.read_bytes() if path.is_file() else False for path in root.rglob("*")}

    def holdout_scores(self, result):
        """The table of holdout scores that a training run logged, given what `train` returned."""
        (path,) = self.folder.glob(f"mlartifacts/*/{result['run_id']}/artifacts/holdout_scores.parquet")
        return pq.read_table(path)
