"""Starts Spark, and turns what goes wrong inside it into plain errors."""

import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from pyspark import SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from features.runtime.errors import RecmillError

OpenSession = Callable[[], AbstractContextManager[SparkSession]]

_AT_START = {
    # Without this a features.py in the working folder would hide our package from Spark's Python workers.
    "spark.executorEnv.PYTHONSAFEPATH": "1",
    # A task that reads cached counts from disk holds on to this many batches of 4 MB. Spark's 100 can fill the heap.
    "spark.serializer.objectStreamReset": "1",
}


@contextmanager
def submitted_session(verbose: bool, name: str = "recmill fg") -> Iterator[SparkSession]:
    """The session of a spark-submit, which has chosen the master and the deploy mode."""
    spark = SparkSession.builder.appName(name).config(map=dict(_AT_START)).getOrCreate()
    if not verbose:  # a task that meets bad data would log a JVM trace; its cause still reaches the driver
        spark.sparkContext.setLogLevel("FATAL")
    try:
        yield spark
    finally:
        spark.stop()


@contextmanager
def launched_session(master: str | None, verbose: bool = False, name: str = "recmill fg") -> Iterator[SparkSession]:
    """The active session if there is one, or else a new one, which listens on loopback if it is local."""
    if active := SparkSession.getActiveSession():
        yield active
        return
    settings: dict[str, Any] = _AT_START | {"spark.ui.showConsoleProgress": "false"}
    if master and master.startswith("local"):
        os.environ["PYSPARK_PYTHON"] = sys.executable
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        settings |= {
            "spark.ui.enabled": "false",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.memory": os.environ.get("SPARK_DRIVER_MEMORY", "2g"),
            "spark.sql.shuffle.partitions": str(os.cpu_count() or 2),
            "spark.sql.warehouse.dir": os.path.join(tempfile.gettempdir(), "recmill-warehouse"),
        }
    with _jvm_output_hidden(not verbose):
        spark = (
            SparkSession.builder.appName(name)
            .config(map=settings | ({"spark.master": master} if master else {}))
            .getOrCreate()
        )
    try:
        yield spark
    finally:
        spark.stop()


@contextmanager
def _jvm_output_hidden(hide: bool) -> Iterator[None]:
    """A JVM started within this block inherits a scratch file as its stdout and stderr."""
    sys.stdout.flush()
    with tempfile.TemporaryFile() as log:
        saved = [os.dup(1), os.dup(2)]
        os.dup2(log.fileno() if hide else 2, 1)
        os.dup2(log.fileno() if hide else 2, 2)
        try:
            yield
        except Exception as error:
            log.seek(0)
            said = [line for line in log.read().decode(errors="replace").splitlines() if not line.startswith("\t")]
            cause = said[-1] if said and SparkContext._gateway is None else _first_message(str(error))
            raise RecmillError(f"Spark did not start: {cause}\nAdd --verbose to see its log.") from None
        finally:
            for number, copy in enumerate(saved, 1):
                os.dup2(copy, number)
                os.close(copy)


@contextmanager
def configured(spark: SparkSession, timezone: str) -> Iterator[None]:
    """The settings that values depend on, for the length of a job. Errors in users' data come out plain."""
    settings = {
        "spark.sql.ansi.enabled": "true",
        "spark.sql.session.timeZone": timezone,
        "spark.sql.execution.arrow.maxRecordsPerBatch": "65536",
        "spark.sql.execution.arrow.maxBytesPerBatch": "32m",
    }
    before = {key: spark.conf.get(key, None) for key in settings}
    for key, value in settings.items():
        spark.conf.set(key, value)
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True
    try:
        yield
    except Exception as error:
        if message := _users_mistake(error):
            raise RecmillError(message) from None
        raise
    finally:
        for key, old in before.items():
            spark.conf.unset(key) if old is None else spark.conf.set(key, old)


def _users_mistake(error: Exception) -> str | None:
    text = str(error)
    if ours := re.findall(r"^features\.runtime\.errors\.(?:RecmillError|BadValues): (.*)$", text, re.MULTILINE):
        return str(ours[-1])
    if "No module named 'features" in text or "No module named 'spark_jobs" in text:
        return "Spark's executors cannot import recmill. Install it there, and set PYSPARK_PYTHON to that Python."
    if full := re.search(r"^(?:OSError|PermissionError|FileNotFoundError): (.*)$", text, re.MULTILINE):
        return f"An executor could not read or write: {full[1]}"
    if re.search(r"java\.\S+: .*No space left on device", text):
        return "A disk that Spark keeps its scratch files on is full. Make room, or set SPARK_LOCAL_DIRS."
    if died := re.search(r"Python worker exited unexpectedly|ExecutorLostFailure|OutOfMemoryError", text):
        return f"An executor died ({died[0]}), perhaps for want of memory. Run the same command again to go on."
    # SQLSTATE class 22 is bad data: a failed cast, a division by zero.
    if isinstance(error, PySparkException) and (error.getSqlState() or "").startswith("22"):
        return f"source.where or a label failed on the data: {plain_spark_message(error)}"
    return None


def plain_spark_message(error: Exception) -> str:
    message = _first_message(str(error))
    return re.split(r' SQLSTATE|; line \d| If necessary set "spark', re.sub(r"^\[[\w.]+\] ", "", message))[0]


def _first_message(text: str) -> str:
    lines = [line for line in text.strip().splitlines() if not line.startswith("An error occurred while calling")]
    return lines[0].lstrip(": ") if lines else text
