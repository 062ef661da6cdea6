"""Makes petastorm 0.12.1 work on current pyarrow, which has dropped the modules and the dataset class it was built on.

pyarrow itself is left as it is. Our reader takes its row groups from manifests, so petastorm's own discovery,
which would list every folder and open every footer, is given that plan instead.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

_DROPPED = {"pyarrow.filesystem": "LocalFileSystem", "pyarrow.hdfs": "HadoopFileSystem"}
"""The modules that pyarrow has dropped, each with the class that petastorm imports from it."""

for _module, _class in _DROPPED.items():
    sys.modules[_module] = ModuleType(_module)
    setattr(sys.modules[_module], _class, type(_class, (), {}))
try:
    from petastorm import reader as _reader
    from petastorm.reader import Reader
    from petastorm.unischema import Unischema, UnischemaField
    from petastorm.workers_pool import thread_pool as _thread_pool
    from petastorm.workers_pool.ventilator import Ventilator
    from petastorm.workers_pool.worker_base import WorkerBase
finally:
    for _module in _DROPPED:
        del sys.modules[_module]

__all__ = ["PlannedDataset", "Reader", "ThreadPool", "Ventilator", "WorkerBase"]

# Idle workers would otherwise wake a thousand times a second, which takes several percent of a core from training.
_thread_pool.IO_TIMEOUT_INTERVAL_S = 1


class ThreadPool(_thread_pool.ThreadPool):
    """On stopping, it gives each worker the item None, so that none sleeps out its timeout."""

    def stop(self) -> None:
        super().stop()
        for _ in range(self.workers_count):
            self.ventilate(None)


@dataclass(frozen=True)
class PlannedDataset:
    """The row groups and columns to read. `Reader` takes it in place of a `dataset_path`."""

    row_groups: Sequence[Any]
    columns: Sequence[str]


def _schema(dataset: PlannedDataset) -> Unischema:
    # Names only, as the worker gives Arrow tables. They are numbered because petastorm makes attributes of them.
    return Unischema("planned", [UnischemaField(f"c{n}", object, ()) for n in range(len(dataset.columns))])


_reader.pq = SimpleNamespace(ParquetDataset=lambda dataset, **_: dataset)
_reader.infer_or_load_unischema = _schema
_reader.dataset_metadata = SimpleNamespace(load_row_groups=lambda dataset: dataset.row_groups)
