"""A new module in the formats' folder is all that a new input format needs."""

import sys

import pyarrow as pa
import pytest
from pyarrow import feather

from features.config.source import SourceSpec
from features.io import formats
from features.io.formats.registry import format_by_suffix, input_formats
from features.runtime.errors import RecmillError
from tests.features.io.reading import CLEAN_CSV, CLEAN_IDS, read_ids

FEATHER_MODULE = """
import pyarrow as pa

from features.io.formats.columnar import ColumnarFormat, StoredSchema


class FeatherFormat(ColumnarFormat):
    name = "feather"
    suffixes = (".feather",)
    magic = (b"ARROW1",)
    splittable = False

    def read_schema(self, stream):
        return StoredSchema(pa.ipc.open_file(stream).schema)

    def read_batches(self, stream, split, columns):
        file = pa.ipc.open_file(stream)
        first_row_index = 0
        return first_row_index, (file.get_batch(index).select(columns) for index in range(file.num_record_batches))
"""


@pytest.fixture
def feather_file(write, tmp_path, monkeypatch):
    """A Feather file without a suffix, with the module above added to the formats."""
    module = write("formats/feather.py", FEATHER_MODULE)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(module.parent)])
    input_formats.cache_clear()
    feather.write_feather(pa.table(CLEAN_IDS), tmp_path / "events")
    yield tmp_path / "events"
    input_formats.cache_clear()
    sys.modules.pop("features.io.formats.feather", None)


def test_a_new_format_is_recognized_and_read(feather_file):
    assert read_ids(feather_file) == CLEAN_IDS
    assert format_by_suffix("events.feather").name == "feather"


def test_a_new_format_can_be_named_in_a_pipeline_file(feather_file, write):
    assert SourceSpec.parse({"path": str(feather_file), "format": "feather"}).format == "feather"
    with pytest.raises(RecmillError, match="not a feather file: it looks like csv"):
        read_ids(write("log", CLEAN_CSV), format="feather")
