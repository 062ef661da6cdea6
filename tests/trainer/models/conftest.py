import shutil

import pytest
import torch

from tests.planted_tasks import planted_tasks


@pytest.fixture(autouse=True)
def one_thread():
    """These models are too small for more to help."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def built_tasks(spark, built, tmp_path_factory):
    project = planted_tasks(tmp_path_factory.mktemp("tasks"))
    shutil.copy(built.folder / "mlflow.db", project.folder)
    project.fg()
    return project


@pytest.fixture
def store(built_tasks, tmp_path):
    return built_tasks.copy_to(tmp_path)
