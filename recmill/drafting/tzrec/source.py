"""Where the rows are and how to read them, as the `source:` section."""

import os
from pathlib import Path

from features.io.file_listing import list_files
from features.io.formats.registry import format_by_suffix
from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.message import Message

PLACEHOLDER = "events/{dt}"
_FOREIGN = {"odps": "a MaxCompute (ODPS) table", "kafka": "a Kafka topic"}


def convert_source(config: Message, data: str | None, output: Path) -> tuple[Spec, bool]:
    """Also says whether its path is real, and not just a placeholder."""
    settings = config.child("data_config")
    if data:
        list_files(data, "FILE")  # raises if there are none
        if config.text("train_input_path", ""):
            config.note("source.path is the FILE of the command.", "train_input_path")
    path = data or _own_path(config)
    spec: Spec = {"path": PLACEHOLDER if not path else path if "://" in path else os.path.relpath(path, output.parent)}

    kind = settings.peek("dataset_type")
    suggested_format = format_by_suffix(data or "")
    is_csv = kind[-1:] == ["CsvDataset"] and (suggested_format is None or suggested_format.accepts_any_text)
    columns = [field.text("input_name") for field in settings.children("input_fields")]
    columns = columns or [each.split(":")[0].strip() for each in settings.text("input_fields_str", "").split(";")]
    if is_csv:
        spec |= {"format": "csv", "delimiter": settings.text("delimiter", ",")}
        spec |= {"columns": list(filter(None, columns))} if any(columns) and not settings.flag("with_header") else {}
    # recmill reads each column as what its use calls for, so it needs no types.
    settings.settle("dataset_type", "delimiter", "with_header", "input_fields")
    return spec, bool(path)


def _own_path(config: Message) -> str | None:
    name = "train_input_path"
    path, fix = config.text(name, ""), f"source.path is the placeholder {PLACEHOLDER}"
    if foreign := _FOREIGN.get(path.partition("://")[0]):
        config.note(f"This is {foreign}, which recmill cannot read. Export it to parquet files; {fix}.", name)
    elif not path:
        config.note(f"It names no data, so {fix}.", name)
    elif "," in path:
        config.note("source.path is the first of these. Make it a folder or a glob that has them all.", name)
    return None if foreign else path.split(",")[0]
