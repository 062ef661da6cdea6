"""MLflow's own loader scores with the installed recmill, and an export's copy of the code hides no package."""

import subprocess
import sys

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest

import recmill
from recmill.api import commands
from tests.support.project import DAY2

ROWS = [{"user": 2**53 + 8, "item": "02", "price": 0.5}]


@pytest.fixture(scope="module")
def model_folder(shared_shop, tmp_path_factory):
    project = shared_shop.copy_to(tmp_path_factory.mktemp("exported"))
    project.fit(end=DAY2)
    return commands.export(project.load(), output=str(project.folder / "model"))["output"]


def test_with_recmill_installed_loading_leaves_the_import_path_alone(model_folder):
    path_before = list(sys.path)
    scores = mlflow.pyfunc.load_model(model_folder).predict(pd.DataFrame(ROWS))["score"]
    assert sys.path == path_before
    np.testing.assert_array_equal(scores, recmill.load_model(model_folder).predict(ROWS)["score"])


@pytest.mark.slow
def test_another_package_named_trainer_is_not_hidden(model_folder, tmp_path):
    (tmp_path / "trainer.py").write_text("")
    script = f"import mlflow; mlflow.pyfunc.load_model({model_folder!r})"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "another package named `features` or `trainer`" in result.stderr
