"""`recmill check --cluster`: whether executors can import what a job needs, read the source and use the store."""

import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pyspark.sql import SparkSession

from features.config.pipeline import DataPipeline
from features.io.locations import Location
from features.runtime.console import plural, say
from features.runtime.errors import RecmillError
from features.store.store import Store
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.runtime.session import OpenSession, plain_spark_message

PACKAGES = ("recmill", "pyarrow", "numpy", "numba", "pydantic", "sqlglot")
MODULES = ("pandas", "spark_jobs.feature_job.job")
ROUNDS = 5


def check_cluster(pipeline: DataPipeline, open_session: OpenSession) -> dict[str, Any]:
    store, sources = Store(pipeline.store), [files[-1].location for files in JobInputs(pipeline).files.values()]
    folder, existed = store.root / f"_check-{uuid.uuid4().hex[:12]}", store.root.exists()
    try:
        folder.make_folder()
        (folder / "driver").write(b"driver")
        probe = _prober(pickle.dumps((pipeline, folder, sources)))
        ours = probe(-1)
        say("Starting Spark.")
        with open_session() as spark:
            reports, version = _from_each_executor(spark, probe), spark.version
        shared = {info.base_name for info in folder.children()}
    finally:
        with suppress(OSError):
            folder.remove()
            if not existed and not store.root.scheme:
                store.root.remove_if_empty()

    problems = [f"The driver {problem}" for problem in ours["problems"]]
    for name, report in reports.items():
        found = report["problems"] or [
            f"has {package} {theirs}, and the driver {ours['versions'][package]}. Install the same on both."
            for package, theirs in report["versions"].items()
            if theirs != ours["versions"][package]
        ]
        if not found and report["file"] not in shared:
            found = [f"writes to another {store.root} than the driver's. The store must be shared storage."]
        problems += [f"Executor {name} {problem}" for problem in found]
    if problems:
        raise RecmillError("\n".join(problems[:6]))
    executors = f"{plural(len(reports), 'executor')} of Spark {version}"
    say(f"{executors} can import recmill, read the source and use {store.root}.")
    return {"executors": sorted(reports), "spark": version}


def _from_each_executor(spark: SparkSession, probe: Callable[[int], dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Executors join one by one, so this goes on until a round meets no new one."""
    reports: dict[str, dict[str, Any]] = {}
    for _ in range(ROUNDS):
        slots = spark.sparkContext.defaultParallelism
        try:
            found = {
                each["name"]: each for each in spark.sparkContext.parallelize(range(slots), slots).map(probe).collect()
            }
        except Exception as error:
            raise RecmillError(
                f"Spark cannot run Python on its executors: {plain_spark_message(error)}\n"
                "Set PYSPARK_PYTHON to a Python there, of the driver's version, that has recmill[spark]."
            ) from None
        if found.keys() <= reports.keys():
            break
        reports |= found
    return reports


def _prober(pickled: bytes) -> Callable[[int], dict[str, Any]]:
    """The function travels by value and names nothing of ours, so that it runs where recmill is missing."""
    packages, modules = PACKAGES, MODULES

    def probe(number: int) -> dict[str, Any]:
        import importlib.metadata
        import os
        import socket
        import sys

        report: dict[str, Any] = {"problems": [], "versions": {}, "file": uuid.uuid4().hex}
        # Workers of one executor share its scratch folders, and nothing else tells them which executor is theirs.
        report["name"] = f"{socket.gethostname()}/{os.path.basename(os.environ.get('SPARK_LOCAL_DIRS', ''))[-6:]}"
        task, fix = f"import recmill with {sys.executable}", "Install recmill[spark] there, or set PYSPARK_PYTHON."
        try:
            for module in modules:
                importlib.import_module(module)
            report["versions"] = {package: importlib.metadata.version(package) for package in packages}
            task, fix = "load the pipeline", "It needs the driver's packages, those of `python` features too."
            places: tuple[Any, Location, list[Location]] = pickle.loads(pickled)
            _, folder, sources = places
            fix = "It needs the path to be shared storage, and pyarrow's credentials for it."
            for source in sources:
                task = f"read {source}"
                with source.open() as file:
                    file.read(1)
            task = f"read and write {folder.parent}"
            (folder / "driver").read()
            (folder / report["file"]).publish(b"executor")
            (folder / f"{report['file']}-spare").write(b"")
            (folder / f"{report['file']}-spare").remove()
        except Exception as error:
            report["problems"].append(f"cannot {task}: {str(error).strip().splitlines()[0][:200]}. {fix}")
        time.sleep(0 if number < 0 else 0.5)  # holding the slot sends the other tasks to other executors
        return report

    return probe
