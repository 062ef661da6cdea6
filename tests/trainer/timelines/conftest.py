import shutil
from functools import cache

import pytest

from tests.planted_listens import planted_listens, settings_of
from tests.planted_tasks import model_of
from tests.trainer.models.conftest import one_thread  # noqa: F401

ULTRA = ["model.layers=3", "model.semi_local={window: 3, first: 4}", "model.truncation={after: 2, events: 2}"]
ULTRA += ["model.quota={of: seen_action, events: 4}", "model.stochastic_length=1.5", "model.recompute=true"]
VARIANTS = {kind: settings_of(kind) for kind in ("hstu", "sasrec", "dlrm_hstu")}
VARIANTS["ultra"] = [*VARIANTS["dlrm_hstu"], *ULTRA, "model.groups.context=[user, volume]"]


@pytest.fixture(scope="session")
def built_listens(spark, built, tmp_path_factory):
    project = planted_listens(tmp_path_factory.mktemp("listens"))
    shutil.copy(built.folder / "mlflow.db", project.folder)
    project.fg()
    return project


@pytest.fixture
def listens(built_listens, tmp_path):
    return built_listens.copy_to(tmp_path)


@pytest.fixture(scope="session")
def library(built_listens, tmp_path_factory):
    return built_listens.copy_to(tmp_path_factory.mktemp("library"))


@pytest.fixture(scope="session")
def learnt(library):
    """Gives a variant's result and model, which is registered under that name."""

    @cache
    def of(name):
        result = library.train(f"name={name}", *VARIANTS[name])
        return result, model_of(library, result, name)

    return of
