"""The projects that tests share, with their stores built.

Each is built when a test first asks for it, and once for the whole run: pytest-xdist's workers copy it from one folder.
Tests may only read a project of session scope. Each of the other fixtures gives a test its own copy.

Imports are late, so that a run of a few small tests does not wait for torch.
"""

import fcntl
import json
import shutil
from functools import cache

import pytest

import recmill
from recmill.api import commands
from tests.support.models import registered_model
from tests.support.project import DAY1_START, DAY3, Project
from tests.support.simulated.listens import VARIANTS, write_listens
from tests.support.simulated.market import market_rows, write_market
from tests.support.simulated.shop import write_shop
from tests.support.simulated.tasks import write_tasks
from tests.support.simulated.tastes import MODEL_OVERRIDES, write_tastes


@pytest.fixture
def project(tmp_path):
    """A minimal pipeline file, with no events yet."""
    return Project(tmp_path)


@pytest.fixture(scope="session")
def run_folder(request, tmp_path_factory):
    """A temporary folder that all workers of this run share."""
    base = tmp_path_factory.getbasetemp()
    is_xdist_worker = hasattr(request.config, "workerinput")
    return (base.parent if is_xdist_worker else base) / "shared"


def _fill_once(folder, fill):
    """Creates `folder` and calls `fill(folder)`, unless some process has. Returns the folder once it is filled."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    finished = folder.with_suffix(".finished")
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (finished.exists() and folder.exists()):
            finished.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            finished.touch()
    return folder


@pytest.fixture(scope="session")
def build_once(request, run_folder, tmp_path_factory):
    """A function `(name, build)` that returns a new copy of the folder that `build(folder)` filled.

    Only the first worker to ask for a name calls `build`.
    """
    root = request.config.getoption("stores") or run_folder

    def copy_of(name, build):
        return shutil.copytree(_fill_once(root / name, build), tmp_path_factory.mktemp(name), dirs_exist_ok=True)

    return copy_of


@pytest.fixture(scope="session")
def empty_mlflow_database(build_once):
    """The path of an mlflow.db to copy into a project, as making one takes seconds."""

    def build(folder):
        from trainer.tracking.connection import connected

        with connected(f"sqlite:///{folder}/mlflow.db") as client:
            client.search_experiments()

    return build_once("mlflow", build) / "mlflow.db"


@pytest.fixture(scope="session")
def build_store_once(build_once, empty_mlflow_database):
    """A function `(name, write_project)` that returns a copy of the project that `write_project(folder)` writes.

    The feature job has been run on it, once for all workers.
    """

    def copy_of(name, write_project):
        project = Project.from_folder(build_once(name, lambda folder: write_project(folder).fg()))
        shutil.copy(empty_mlflow_database, project.folder)
        return project

    return copy_of


def _cached_trainer(project, overrides_for):
    """Returns a function that trains the model of a given name, once for all workers.

    That function returns the training's result and the registered model, loaded for scoring.
    """

    @cache
    def result_and_model(name):
        def train(folder):
            (folder / "result.json").write_text(json.dumps(project.train(f"name={name}", *overrides_for(name))))

        result = json.loads((_fill_once(project.folder / "results" / name, train) / "result.json").read_text())
        return result, registered_model(project, result, name)

    return result_and_model


# The shop: four small days, for training, gating and housekeeping.


@pytest.fixture(scope="session")
def shared_shop(build_store_once):
    """The shop with its store built. Tests share it, so a test that changes anything takes `shop`."""
    return build_store_once("shop", write_shop)


@pytest.fixture
def shop(shared_shop, tmp_path):
    """The test's own copy of the shop, with its store built."""
    return shared_shop.copy_to(tmp_path)


@pytest.fixture(scope="session")
def shop_with_champion(shared_shop, build_once):
    """A shared shop with a champion, which has trained on two of the store's four days. Copy it to change it."""

    def build(folder):
        project = shared_shop.copy_to(folder)
        project.train(end=DAY3)
        assert commands.promote(project.load())["promoted"]

    return Project.from_folder(build_once("shop_with_champion", build))


@pytest.fixture
def broker():
    """A running Kafka broker on loopback, whose topic has three partitions."""
    from recmill.examples.broker import Broker

    with Broker(partitions=3) as running:
        yield running


@pytest.fixture
def streaming_shop(shop_with_champion, broker, tmp_path):
    """The test's own copy of the shop with a champion, set up to stream from `broker`."""
    from tests.support.streams import StreamProject

    return StreamProject.of(shop_with_champion, tmp_path, broker)


# Tasks: a label for each kind of task, for rankers.


@pytest.fixture(scope="session")
def shared_tasks(build_store_once):
    """The tasks project with its store built. A test that changes anything takes `tasks_project`."""
    return build_store_once("tasks", write_tasks)


@pytest.fixture
def tasks_project(shared_tasks, tmp_path):
    """The test's own copy of the tasks project, with its store built."""
    return shared_tasks.copy_to(tmp_path)


# Tastes: users and a catalogue, for retrieval models.


@pytest.fixture(scope="session")
def shared_tastes(build_store_once):
    """The tastes project with its store built. A test that changes anything takes `tastes`."""
    return build_store_once("tastes", write_tastes)


@pytest.fixture
def tastes(shared_tastes, tmp_path):
    """The test's own copy of the tastes project, with its store built."""
    return shared_tastes.copy_to(tmp_path)


@pytest.fixture(scope="session")
def tastes_with_models(shared_tastes, run_folder):
    """The shared copy of the tastes project in which `train_on_tastes` registers its models."""
    return Project.from_folder(_fill_once(run_folder / "tastes_registry", shared_tastes.copy_to))


@pytest.fixture(scope="session")
def train_on_tastes(tastes_with_models):
    """A function that trains a model type once, registers it under that name, and returns the result and the model."""
    return _cached_trainer(tastes_with_models, lambda name: [f"model.type={name}", *MODEL_OVERRIDES.get(name, [])])


# Listens: timelines, for sequential models.


@pytest.fixture(scope="session")
def shared_listens(build_store_once):
    """The listens project with its store built. A test that changes anything takes `listens`."""
    return build_store_once("listens", write_listens)


@pytest.fixture
def listens(shared_listens, tmp_path):
    """The test's own copy of the listens project, with its store built."""
    return shared_listens.copy_to(tmp_path)


@pytest.fixture(scope="session")
def listens_with_models(shared_listens, run_folder):
    """The shared copy of the listens project in which `train_on_listens` registers its models."""
    return Project.from_folder(_fill_once(run_folder / "listens_registry", shared_listens.copy_to))


@pytest.fixture(scope="session")
def train_on_listens(listens_with_models):
    """Like `train_on_tastes`, for the listens project. The function takes a key of VARIANTS."""
    return _cached_trainer(listens_with_models, VARIANTS.__getitem__)


# The market: every type of feature, for exports and servers.


@pytest.fixture(scope="session")
def market(build_once, empty_mlflow_database):
    """The shared market project. Its store has four days, and its champion was trained when it had three."""

    def build(folder):
        project = write_market(folder)
        shutil.copy(empty_mlflow_database, folder)
        project.fg(end=DAY3)
        project.train()
        commands.promote(project.load(), force=True)
        project.fg()

    return Project.from_folder(build_once("market", build))


@pytest.fixture(scope="session")
def market_champion(market):
    """The market's champion, loaded for scoring."""
    return recmill.load_model("models:/test/1", market.load().tracking_uri)


@pytest.fixture(scope="session")
def fourth_day_rows():
    """80 raw rows of the market's fourth day. Every seventh has ids that the champion has never seen."""
    rows = [row for row in market_rows() if row["ts"] >= DAY1_START + 3 * 86_400][:80]
    for index in range(0, len(rows), 7):
        rows[index] |= {"user": 900 + index, "item": 700 + index}
    return rows


@pytest.fixture
def market_copy(market, empty_mlflow_database, tmp_path):
    """The test's own copy of the market's store and checkpoint, with an empty registry."""
    shutil.copytree(market.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("ml*"))
    shutil.copy(empty_mlflow_database, tmp_path)
    return Project.from_folder(tmp_path)
