import pytest

from tests.shop_days import planted


@pytest.fixture(scope="session")
def built(spark, tmp_path_factory):
    """Four days in a store, and an empty MLflow database, which takes seconds to make."""
    from trainer.tracking.registry import connected

    project = planted(tmp_path_factory.mktemp("planted"))
    project.fg()
    with connected(project.load().tracking_uri) as client:
        client.search_experiments()
    return project


@pytest.fixture
def shop(built, tmp_path):
    return built.copy_to(tmp_path)
