"""The petastorm reader: exact values, order, read-ahead and errors."""

import sys
import threading
import time
from dataclasses import dataclass
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.manifest import DataFile
from features.store.store import Store
from trainer.config.segments import Segment
from trainer.data import reader
from trainer.data.read_plan import RowGroup

DAY = date(2025, 3, 1)
TABLE = pa.table(
    {
        "id": [2**63 - 1, None, 2**53 + 1, None, None, None],
        "ragged": [[1, 2], [3], [], [None, 4], None, None],
        "nested": [[[1], []], [], [[2, 3]], None, None, None],
        "text": ["a", None, "", "b", None, None],
    }
)


@pytest.fixture
def stored(tmp_path):
    store = Store(str(tmp_path))
    store.partition(DAY).make_folder()
    path = tmp_path / f"features/dt={DAY}/part-0.parquet"
    pq.write_table(TABLE, path, row_group_size=2, write_page_checksum=True, compression="none")
    file = DataFile(name=path.name, bytes=path.stat().st_size, row_groups=[2, 2, 2])
    return store, [RowGroup(Segment(DAY), file, number) for number in range(3)], path


def test_petastorm_gives_exact_values_and_types(stored):
    store, groups, _ = stored
    with reader.PlanReader(store, groups, TABLE.column_names) as opened:
        assert isinstance(opened, sys.modules["petastorm.reader"].Reader)
        assert pa.concat_tables(opened).equals(TABLE)
    assert not {"pyarrow.filesystem", "pyarrow.hdfs"} & sys.modules.keys()


@dataclass
class SlowGroup:
    number: int
    started: list

    def read(self, store, columns):
        self.started.append(self.number)
        time.sleep(0.004 * (self.number % 3 == 0))
        return self.number


def test_order_is_the_plans_and_reading_ahead_is_bounded():
    threads = threading.active_count()
    for _ in range(20):
        started, taken = [], []
        for number in reader.read(None, [SlowGroup(n, started) for n in range(12)], ["x"]):
            time.sleep(0.01 * (number == 2))
            assert max(started) <= number + reader.READ_AHEAD
            taken.append(number)
        assert taken == list(range(12))
    abandoned = reader.read(None, [SlowGroup(n, []) for n in range(12)], ["x"])
    next(abandoned)
    abandoned.close()
    assert threading.active_count() <= threads


@pytest.mark.parametrize("damage", ["removed", "replaced", "flipped"])
def test_a_damaged_file_is_named(stored, damage, capfd):
    store, groups, path = stored
    content = path.read_bytes()
    path.unlink()
    if damage != "removed":
        path.write_bytes(content + b" " if damage == "replaced" else content.replace(b"\xff" * 7, b"\xfe" * 7))
    with pytest.raises(RecmillError, match=r"Cannot read .*part-0.parquet.*--rebuild"):
        list(reader.read(store, groups, ["id"]))
    assert "Traceback" not in capfd.readouterr().err


def test_remote_errors_are_retried_and_then_named(stored, monkeypatch):
    _, groups, path = stored
    store, real_open = Store(f"local://{path.parents[2]}"), Location.open
    failures_left = 3

    def flaky_open(location):
        nonlocal failures_left
        failures_left -= 1
        if failures_left >= 0:
            raise OSError("connection reset")
        return real_open(location)

    monkeypatch.setattr(Location, "open", flaky_open)
    monkeypatch.setattr("features.io.locations.RETRY_PAUSES", (0, 0, 0))
    assert pa.concat_tables(reader.read(store, groups, TABLE.column_names)).equals(TABLE)
    failures_left = 100
    with pytest.raises(RecmillError, match="Cannot read .*part-0.parquet: connection reset"):
        list(reader.read(store, groups, ["id"]))
