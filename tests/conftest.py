import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.project import Project
from tests.s3_server import CREDENTIALS

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Before Spark starts, so that its workers have them too.
os.environ.pop("AWS_SESSION_TOKEN", None)
os.environ.update(CREDENTIALS, AWS_EC2_METADATA_DISABLED="true")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def spark():
    from recmill.environment import require_spark
    from spark_jobs.runtime.session import launched_session

    require_spark()
    with launched_session("local[2]") as session:
        yield session


@pytest.fixture
def project(spark, tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    """Finds a public data set, which is not part of the project."""
    root = Path(os.environ.get("RECMILL_DATA", Path(__file__).parents[2] / "shared" / "data"))

    def find(name):
        if folder := min(root.glob(f"{name}*"), default=None):
            return folder
        pytest.skip(f"needs {name}: run `recmill data get {name}` and set RECMILL_DATA to the folder above it")

    return find
