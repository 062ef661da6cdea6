"""Checks that what a command needs is installed, and otherwise gives the command that installs it."""

import importlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import NoReturn

FBGEMM = "1.8.0"
LEAST_JAVA = 17


class ShadowedPackage(ImportError):
    """Another package has taken the import name of one of ours."""


def require_own(*packages: str) -> None:
    for name in packages:
        spec = importlib.util.find_spec(name)
        origin = Path(spec.origin) if spec and spec.origin else None
        # Read, not imported: it may be a script of the user's.
        if origin is None or "PART_OF_RECMILL" not in origin.read_text(errors="replace"):
            raise ShadowedPackage(
                f"recmill's package `{name}` is hidden by {origin or 'another of that name'}. If it is yours, rename "
                f"it or work from another folder. If it was installed: `pip uninstall {name}`, then reinstall recmill."
            )


def require_spark() -> None:
    require_own("features", "spark_jobs")
    _require_modules("spark", "pyspark", "pandas")
    private = Path(sys.prefix, "jdk", "lib", "jvm")  # where `make` puts Java on a machine that has none
    if private.exists():
        os.environ["JAVA_HOME"] = str(private)
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=os.path.join(home, "bin") if home else None)
    version = _java_version(java) if java else None
    if not version or version < LEAST_JAVA:
        found = f"Java {version}" if version else "none"
        install = (
            "brew install openjdk@17" if sys.platform == "darwin" else "sudo apt-get install openjdk-17-jre-headless"
        )
        place = f" in JAVA_HOME ({home})" if home else ""
        _fail(f"Spark needs Java {LEAST_JAVA} or later, and found {found}{place}. Install it:\n  {install}")


@cache
def _java_version(program: str) -> int | None:
    """The major version. It is remembered, as asking starts a JVM."""
    output = subprocess.run([program, "-version"], capture_output=True, text=True).stderr
    match = re.search(r'version "(?:1\.)?(\d+)', output)
    return int(match[1]) if match else None


def require_scoring(sharded: bool = False, served: bool = False) -> None:
    require_own("features", "trainer")
    needs = ["torch", "mlflow", "safetensors", *["fastapi", "uvicorn", "prometheus_client"] * served]
    _require_modules(_training_extra(), *needs)
    if sharded:
        require_training()


def can_score() -> bool:
    return all(map(importlib.util.find_spec, ("mlflow", "torch")))


def require_training(on_ray: bool = False) -> None:
    require_own("features", "trainer")
    _require_modules(_training_extra(), "torch", "torchrec", "petastorm", "mlflow", "safetensors")
    _require_modules("ray", *["ray"] * on_ray)
    builds = {name: _installed(name) for name in ("fbgemm-gpu", "fbgemm-gpu-cpu")}
    if builds["fbgemm-gpu"] == FBGEMM and builds["fbgemm-gpu-cpu"]:
        problem = "The CUDA and CPU builds of fbgemm are both installed, into one folder"
    else:
        try:
            importlib.import_module("fbgemm_gpu")
            return
        except (ImportError, OSError, RuntimeError, AttributeError) as error:
            problem = (
                f"fbgemm does not load ({str(error).strip().splitlines()[0][:160]}). Its build must fit this machine"
            )
    _fail(f"{problem}. Run:\n  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && {install_command(_training_extra())}")


def require_streaming() -> None:
    require_training()
    _require_modules("kafka", "confluent_kafka")


def require_everything(on_ray: bool = False) -> None:
    require_training(on_ray)  # first, as its extra includes Spark's
    require_spark()


def install_command(extra: str) -> str:
    """The pip command that adds an extra, from wherever this copy came. recmill is not on PyPI."""
    try:
        origin = json.loads(importlib.metadata.distribution("recmill").read_text("direct_url.json") or "{}")
    except importlib.metadata.PackageNotFoundError:
        origin = {}
    url, cpu = origin.get("url", ""), extra == "cpu"
    if "vcs_info" in origin:
        url = f"git+{url.replace('file:///', 'file://localhost/')}@{origin['vcs_info']['commit_id']}"
        return (
            "pip install "
            + f'"fbgemm-gpu @ {url}#subdirectory=packaging/fbgemm-cpu" ' * cpu
            + f'"recmill[{extra}] @ {url}"'
        )
    from urllib.parse import unquote

    path = unquote(url.removeprefix("file://"))
    if "dir_info" in origin:
        editable = "-e " * origin["dir_info"].get("editable", False)
        return "pip install " + f'"{path}/packaging/fbgemm-cpu" ' * cpu + f'{editable}"{path}[{extra}]"'
    if url.startswith("file://"):
        return f'pip install --find-links "{os.path.dirname(path)}" "{path}[{extra}]"'
    return "pip install " + "./packaging/fbgemm-cpu " * cpu + f'".[{extra}]"    # in a clone of recmill'


def silence_libraries() -> None:
    """Hides the notices of torch, MLflow and Spark, which a user can do nothing about."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def is_silenced() -> bool:
    return logging.root.manager.disable >= logging.WARNING


def under_torchrun() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


def _training_extra() -> str:
    return "cuda" if Path("/proc/driver/nvidia/version").exists() or shutil.which("nvidia-smi") else "cpu"


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _require_modules(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        _fail(
            f"This needs {', '.join(missing)}, from recmill's `{extra}` extra. Install it:\n  {install_command(extra)}"
        )


def _fail(message: str) -> NoReturn:
    from features.runtime.errors import RecmillError

    raise RecmillError(message)
