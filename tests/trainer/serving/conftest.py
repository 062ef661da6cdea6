import shutil

import pyarrow as pa
import pytest

import recmill
from recmill import commands
from tests.pipelines import STATELESS, random_rows, write_files
from tests.project import DAY3, MIDNIGHT, Project

FEATURES = STATELESS | {
    "user": {"type": "id", "zch": {"size": 60, "buckets": 5}},
    "item": {"type": "id", "zch": {"size": 140, "buckets": 7}},
    "word": {"type": "id", "vocab": {"size": 3}, "default": "oat"},
    "type": {"type": "id", "input": "word", "hash_bucket_size": 7},
    "level": {"type": "raw", "input": "price", "quantiles": 4},
    "scaled": {"type": "raw", "input": "price", "normalizer": "zscore"},
    "shelf": {"type": "id", "hash_bucket_size": 300},
    "tags": {"type": "id", "separator": "|", "pooling": "mean", "zch": {"size": 150, "buckets": 5}},
    "weight": {"type": "raw", "normalizer": "log1p"},
    "floor": {"type": "id", "zch": {"size": 8}},
    "taste": {"type": "combo", "input": ["user", "shelf"], "default": "none", "zch": {"size": 120, "buckets": 4}},
    "seen": {"type": "history", "input": "item", "by": "user", "length": 5},
    "eager": {"type": "rate", "input": "click", "by": "user", "window": "2d", "normalizer": "zscore"},
    "views": {"type": "count", "by": ["item", "word"], "boundaries": [1, 3]},
}


@pytest.fixture(scope="session")
def market(spark, built, tmp_path_factory):
    """Every type of feature and a chain of side tables. The champion has three days, and the store a fourth."""
    project = Project(tmp_path_factory.mktemp("market"))
    shutil.copy(built.folder / "mlflow.db", project.folder)
    write_files(project)
    project.write("log.parquet", pa.Table.from_pylist(random_rows(0, 800, 4)))
    items = (f"{n},s{n % 4},{'|'.join('abcde'[n % 3 : n % 6])},{n * 1.5 if n % 5 else -1}\n" for n in range(17))
    project.write("items.csv", "item,shelf,tags,weight\n" + "".join(items))
    project.write("shelves.parquet", {"shelf": ["s0", "s1", "s2"], "floor": [1, 2, None]})
    joins = [{"path": "items.csv", "key": "item", "null_values": [-1]}, {"path": "shelves.parquet", "key": "shelf"}]
    source = {"path": "log.parquet", "time": "ts", "joins": joins, "null_values": ["?"]}
    project.configure(source=source, features=FEATURES, train={"batch_size": 32}).fg(end=DAY3)
    project.trained = project.train()
    commands.promote(project.load(), force=True)
    project.fg()
    return project


@pytest.fixture(scope="session")
def champion(market):
    return recmill.load_model("models:/test/1", market.load().tracking_uri)


@pytest.fixture(scope="session")
def new_rows():
    """Of the day after the champion's state. Some have ids that it has never met."""
    rows = [row for row in random_rows(0, 800, 4) if row["ts"] >= MIDNIGHT + 3 * 86_400][:80]
    return [row | ({"user": 900 + n, "item": 700 + n} if n % 7 == 0 else {}) for n, row in enumerate(rows)]


@pytest.fixture
def own_market(market, built, tmp_path):
    """The same store and checkpoint, with a registry of its own that has no versions."""
    shutil.copytree(market.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("ml*"))
    shutil.copy(built.folder / "mlflow.db", tmp_path)
    return Project(tmp_path).configure(**market.sections)
