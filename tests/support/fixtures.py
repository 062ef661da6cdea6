"""The projects that tests share, with their stores built.

Each is built when a test first asks for it, and once for the whole run: pytest-xdist's workers copy it from one folder.
A fixture of session scope is for tests that only read it. The others are a test's own copy.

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
from tests.support.project import DAY3, MIDNIGHT, Project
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
    """Calls `fill(folder)` on a new folder, unless another process does. Returns the folder once it is filled."""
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
    """A function of a name and of `build(folder)`, which returns a new copy of the folder that `build` filled.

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
    """A function of a name and of `write_project(folder)`, which returns a copy of that project after `fg`."""

    def copy_of(name, write_project):
        project = Project.from_folder(build_once(name, lambda folder: write_project(folder).fg()))
        shutil.copy(empty_mlflow_database, project.folder)
        return project

    return copy_of


def _cached_trainer(project, overrides_for):
    """A function from a model's name to its training's result and its scorer. All workers share one training."""

    @cache
    def result_and_model(name):
        def train(folder):
            (folder / "result.json").write_text(json.dumps(project.train(f"name={name}", *overrides_for(name))))

        result = json.loads((_fill_once(project.folder / "results" / name, train) / "result.json").read_text())
        return result, registered_model(project, result, name)

    return result_and_model


# The shop: four small days, for training, gating and housekeeping.


@pytest.fixture(scope="session")
def built(build_store_once):
    return build_store_once("shop", write_shop)


@pytest.fixture
def shop(built, tmp_path):
    return built.copy_to(tmp_path)


@pytest.fixture(scope="session")
def daily(built, build_once):
    """The shop with a champion, which has trained on two of the store's four days."""

    def build(folder):
        project = built.copy_to(folder)
        project.train(end=DAY3)
        assert commands.promote(project.load())["promoted"]

    return Project.from_folder(build_once("shop_with_champion", build))


@pytest.fixture
def broker():
    from recmill.examples.broker import Broker

    with Broker(partitions=3) as running:
        yield running


@pytest.fixture
def live(daily, broker, tmp_path):
    """The shop with a champion, set up to stream from `broker`."""
    from tests.support.streams import StreamProject

    return StreamProject.of(daily, tmp_path, broker)


# Tasks: a label for each kind of task, for rankers.


@pytest.fixture(scope="session")
def built_tasks(build_store_once):
    return build_store_once("tasks", write_tasks)


@pytest.fixture
def store(built_tasks, tmp_path):
    return built_tasks.copy_to(tmp_path)


# Tastes: users and a catalogue, for retrieval models.


@pytest.fixture(scope="session")
def built_tastes(build_store_once):
    return build_store_once("tastes", write_tastes)


@pytest.fixture
def tastes(built_tastes, tmp_path):
    return built_tastes.copy_to(tmp_path)


@pytest.fixture(scope="session")
def registry(built_tastes, run_folder):
    """The copy of the tastes project in which the next fixture registers its models."""
    return Project.from_folder(_fill_once(run_folder / "tastes_registry", built_tastes.copy_to))


@pytest.fixture(scope="session")
def trained(registry):
    """A function from a model type to its training's result and its model, which is registered under that name."""
    return _cached_trainer(registry, lambda name: [f"model.type={name}", *MODEL_OVERRIDES.get(name, [])])


# Listens: timelines, for sequential models.


@pytest.fixture(scope="session")
def built_listens(build_store_once):
    return build_store_once("listens", write_listens)


@pytest.fixture
def listens(built_listens, tmp_path):
    return built_listens.copy_to(tmp_path)


@pytest.fixture(scope="session")
def library(built_listens, run_folder):
    """The copy of the listens project in which the next fixture registers its models."""
    return Project.from_folder(_fill_once(run_folder / "listens_registry", built_listens.copy_to))


@pytest.fixture(scope="session")
def learnt(library):
    """A function from a key of VARIANTS to its training's result and its model, which is registered under that name."""
    return _cached_trainer(library, VARIANTS.__getitem__)


# The market: every type of feature, for exports and servers.


@pytest.fixture(scope="session")
def market(build_once, empty_mlflow_database):
    """Its champion was trained when the store had three days. The store has a fourth by now."""

    def build(folder):
        project = write_market(folder)
        shutil.copy(empty_mlflow_database, folder)
        project.fg(end=DAY3)
        project.train()
        commands.promote(project.load(), force=True)
        project.fg()

    return Project.from_folder(build_once("market", build))


@pytest.fixture(scope="session")
def champion(market):
    return recmill.load_model("models:/test/1", market.load().tracking_uri)


@pytest.fixture(scope="session")
def new_rows():
    """Raw rows of the market's fourth day. Some have ids that its champion has never seen."""
    rows = [row for row in market_rows() if row["ts"] >= MIDNIGHT + 3 * 86_400][:80]
    for number in range(0, len(rows), 7):
        rows[number] |= {"user": 900 + number, "item": 700 + number}
    return rows


@pytest.fixture
def own_market(market, empty_mlflow_database, tmp_path):
    """A copy of the market's store and checkpoint, with an empty registry."""
    shutil.copytree(market.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("ml*"))
    shutil.copy(empty_mlflow_database, tmp_path)
    return Project.from_folder(tmp_path)
