"""The setup script, and recmill installed from wheels or from git into a new environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT


def shell(command, folder, **environment):
    """Runs the command without the tests' own Python and Spark variables."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYSPARK", "PYTHON", "SPARK"))
    }
    return subprocess.run(command, shell=True, cwd=folder, env=inherited | environment, capture_output=True, text=True)


def run_successfully(command, folder, **environment):
    """Asserts that the command succeeds, and returns its output."""
    process = shell(command, folder, **environment)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
    return process.stdout


@pytest.fixture
def source(tmp_path):
    """The project's files, without anything that was built here."""
    copy = tmp_path / "source"
    for name in ("features", "spark_jobs", "trainer", "recmill", "packaging"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "build", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    yield copy
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # gigabytes


def test_setup_without_java_stops_at_once_with_the_line_to_run(source, tmp_path):
    (tmp_path / "bin").mkdir()
    for program in ("bash", "dirname", "uname", "sed", "head"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    process = shell("bash packaging/setup.sh", source, PATH=str(tmp_path / "bin"), JAVA_HOME="", VENV=".venv")
    assert process.returncode == 2
    assert "apt-get install openjdk-17" in process.stderr
    assert not (source / ".venv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheels", pytest.param("git", marks=pytest.mark.lengthy)])
def test_installed_elsewhere_the_demo_names_its_extra_and_then_runs(source, tmp_path, way):
    run_successfully(f"{sys.executable} -m venv venv", tmp_path)
    venv_variables = {
        "PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}",
        "PIP_CONSTRAINT": str(ROOT / "packaging/constraints.txt"),
    }
    if (private_java := Path(sys.prefix, "jdk/lib/jvm")).exists():
        venv_variables["JAVA_HOME"] = str(private_java)
    if way == "wheels":
        run_successfully(
            "pip wheel --no-deps -w ../dist . ./packaging/fbgemm-cpu && pip install ../dist/recmill-*.whl",
            source,
            **venv_variables,
        )
        shutil.rmtree(source)
    else:
        run_successfully(
            "git init && git add . && git -c user.name=test -c user.email=test@localhost commit -m test", source
        )
        run_successfully(f'pip install "recmill @ git+file://localhost{source}"', tmp_path, **venv_variables)

    refused = shell("recmill demo", tmp_path, **venv_variables)
    assert refused.returncode == 2
    assert "Traceback" not in refused.stderr
    run_successfully(refused.stderr.splitlines()[-1], tmp_path, **venv_variables)
    result = json.loads(run_successfully("recmill demo --json", tmp_path, **venv_variables))
    assert 0.72 < result["metrics"]["auc"] < result["best_auc"]
    assert run_successfully(
        "python -c 'import trainer; print(trainer.__file__)'", tmp_path, **venv_variables
    ).startswith(f"{tmp_path}/venv")
