import pytest
import torch

from recmill import commands
from recmill.examples.broker import Broker
from tests.project import DAY3
from tests.streams import Streamed


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def broker():
    with Broker(partitions=3) as own:
        yield own


@pytest.fixture(scope="session")
def daily(built, tmp_path_factory):
    """The champion has learnt two of the store's four days."""
    project = built.copy_to(tmp_path_factory.mktemp("daily"))
    project.train(end=DAY3)
    assert commands.promote(project.load())["promoted"]
    return project


@pytest.fixture
def live(daily, broker, tmp_path):
    project = Streamed.of(daily, tmp_path, broker)
    for file in project.deltas():
        file.unlink()
    return project
