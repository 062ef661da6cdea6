"""The parent of Spark's Python workers in the tests. It imports once what each of them would spend seconds on.

Spark forks a new worker after every task that fails, and collects garbage in a worker after each task that succeeds.
`gc.freeze()` keeps the preloaded modules out of those collections.
"""

import gc
import importlib
import pkgutil
import sys
from contextlib import suppress


def preload():
    # Spark puts a zipped pyspark first. It has no bytecode, so the installed one loads much faster.
    sys.path[:] = [entry for entry in sys.path if not entry.endswith((".zip", ".jar"))]
    for name in ("pyspark.worker", "pandas", "pyarrow.dataset", "pyarrow.parquet", "spark_jobs.fg"):
        importlib.import_module(name)
    for module in pkgutil.walk_packages(sys.modules["spark_jobs"].__path__, "spark_jobs."):
        # Scoring imports MLflow, and few tasks need it.
        if not module.name.startswith(("spark_jobs.score", "spark_jobs.scoring")):
            with suppress(Exception):  # the task that needs a broken module reports it
                importlib.import_module(module.name)

    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()  # as numba does before it first loads a compiled function


if __name__ == "__main__":
    gc.disable()
    preload()
    gc.freeze()
    gc.enable()

    from pyspark.daemon import manager

    manager()
