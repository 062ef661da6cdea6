import pytest

from recmill import commands
from recmill.examples.broker import Broker
from tests.project import DAY3
from tests.streams import Streamed
from tests.trainer.models.conftest import one_thread  # noqa: F401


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
    return Streamed.of(daily, tmp_path, broker)
