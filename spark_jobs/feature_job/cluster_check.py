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
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.runtime.session import OpenSession, plain_spark_message

PACKAGES = ("recmill", "pyarrow", "numpy", "numba", "pydantic", "sqlglot")
"""Executors must have the driver's versions of these."""
MODULES = ("pandas", "spark_jobs.feature_job.job")
"""Executors must be able to import these."""
MAX_ROUNDS = 5
"""The most rounds of probing tasks that are sent to the executors."""
MAX_PROBLEMS_SHOWN = 6
DRIVER_TASK = -1
"""The task number with which the driver runs the probe itself."""

Report = dict[str, Any]
"""What a probe found: the executor's `name`, its `problem` or None, its packages' `versions`, and the `file` that it
wrote. It is a dict so that it can be made where recmill is missing."""


def check_cluster(pipeline: DataPipeline, open_session: OpenSession) -> dict[str, Any]:
    """Probes the driver and every executor, and raises with their problems. Returns what `--json` prints."""
    root = Location.of(pipeline.store)
    store_existed = root.exists()
    source_files = [files[-1].location for files in JobInputs(pipeline).files.values()]
    folder = root / f"_check-{uuid.uuid4().hex[:12]}"
    try:
        folder.make_folder()
        (folder / "driver").write(b"driver")
        probe = _make_probe(pickle.dumps((pipeline, folder, source_files)))
        driver = probe(DRIVER_TASK)
        say("Starting Spark.")
        with open_session() as spark:
            executors = _probe_every_executor(spark, probe)
            spark_version = spark.version
        visible_files = {info.base_name for info in folder.children()}
    finally:
        with suppress(OSError):
            folder.remove()
            if not store_existed and not root.scheme:
                root.remove_if_empty()

    problems = [f"The driver {driver['problem']}"] if driver["problem"] else []
    for name, report in executors.items():
        executor_problems = [report["problem"]] if report["problem"] else _version_mismatches(report, driver)
        if not executor_problems and report["file"] not in visible_files:
            executor_problems = [f"writes to another {root} than the driver's. The store must be shared storage."]
        problems += [f"Executor {name} {problem}" for problem in executor_problems]
    if problems:
        raise RecmillError("\n".join(problems[:MAX_PROBLEMS_SHOWN]))
    executor_count = plural(len(executors), "executor")
    say(f"{executor_count} of Spark {spark_version} can import recmill, read the source and use {root}.")
    return {"executors": sorted(executors), "spark": spark_version}


def _version_mismatches(executor: Report, driver: Report) -> list[str]:
    return [
        f"has {package} {executor['versions'][package]}, and the driver {version}. Install the same on both."
        for package, version in driver["versions"].items()
        if executor["versions"][package] != version
    ]


def _probe_every_executor(spark: SparkSession, probe: Callable[[int], Report]) -> dict[str, Report]:
    """Returns a report for each executor. Executors join one by one, so rounds repeat until one finds no new one."""
    reports: dict[str, Report] = {}
    for _ in range(MAX_ROUNDS):
        slots = spark.sparkContext.defaultParallelism
        try:
            round_reports = spark.sparkContext.parallelize(range(slots), slots).map(probe).collect()
        except Exception as error:
            raise RecmillError(
                f"Spark cannot run Python on its executors: {plain_spark_message(error)}\n"
                "Set PYSPARK_PYTHON to a Python there, of the driver's version, that has recmill[spark]."
            ) from None
        if all(report["name"] in reports for report in round_reports):
            break
        reports |= {report["name"]: report for report in round_reports}
    return reports


def _make_probe(pickled_inputs: bytes) -> Callable[[int], Report]:
    """The probe is pickled by value and refers to nothing in recmill, so that it runs where recmill is missing."""

    def probe(task_number: int) -> Report:
        import importlib.metadata
        import os
        import socket
        import sys

        # A Python worker can identify its executor only by the scratch folders, which that executor's workers share.
        name = f"{socket.gethostname()}/{os.path.basename(os.environ.get('SPARK_LOCAL_DIRS', ''))[-6:]}"
        report: Report = {"name": name, "problem": None, "versions": {}, "file": uuid.uuid4().hex}
        step = f"import recmill with {sys.executable}"
        fix = "Install recmill[spark] there, or set PYSPARK_PYTHON."
        try:
            for module in MODULES:
                importlib.import_module(module)
            report["versions"] = {package: importlib.metadata.version(package) for package in PACKAGES}
            step = "load the pipeline"
            fix = "It needs the driver's packages, those of `python` features too."
            _, folder, source_files = pickle.loads(pickled_inputs)
            fix = "It needs the path to be shared storage, and pyarrow's credentials for it."
            for location in source_files:
                step = f"read {location}"
                with location.open() as file:
                    file.read(1)
            step = f"read and write {folder.parent}"
            (folder / "driver").read()
            (folder / report["file"]).publish(b"executor")
            (folder / f"{report['file']}-spare").write(b"")
            (folder / f"{report['file']}-spare").remove()
        except Exception as error:
            report["problem"] = f"cannot {step}: {str(error).strip().splitlines()[0][:200]}. {fix}"
        if task_number != DRIVER_TASK:
            time.sleep(0.5)  # holding the slot sends the other tasks to other executors
        return report

    return probe
