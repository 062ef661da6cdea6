"""The Airflow commands of docs/how-to/airflow.md, which tests/docs cannot run because it has no Airflow."""

import os
import subprocess
import sys
from datetime import date

import pytest

from features.store.store import Store
from recmill.api.commands import load_pipeline
from tests.docs.pages import DOCS, read_fences
from tests.docs.running import run_page
from tests.support.paths import ROOT
from tests.support.spark import spark_environment

pytestmark = pytest.mark.airflow
PAGE = DOCS / "how-to/airflow.md"


def test_the_manuals_commands_run_the_shops_first_day(tmp_path):
    clone = tmp_path / "home/recmill"
    clone.mkdir(parents=True)
    (clone / "airflow_dags").symlink_to(ROOT / "airflow_dags")
    (clone / ".venv").symlink_to(sys.prefix)
    (clone / ".venv-airflow").symlink_to(ROOT / os.environ.get("AIRFLOW_VENV", ".venv-airflow"))
    run_page(PAGE, tmp_path)
    (commands,) = (fence.text for fence in read_fences(PAGE) if "airflow dags test" in fence.text)

    process = subprocess.run(
        ["bash", "-e", "-c", commands],
        cwd=tmp_path / "shop",
        env=spark_environment() | {"HOME": str(clone.parent), "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
        timeout=600,
    )

    assert process.returncode == 0, process.stdout + process.stderr
    manifests = Store(load_pipeline(tmp_path / "shop/pipeline.yaml").data.store).manifests()
    assert {day: manifest.rows for day, manifest in manifests.items()} == {date(2025, 3, 3): 10_000}
