"""A small log, and a function that reads any file as the feature job does."""

from features.columns.column import Column
from features.io.file_layout import FileLayout
from features.io.file_listing import list_files
from features.io.reader import FileReader
from features.io.splits import split_files

CLEAN_CSV = "user,item,note\n007,café,x\n8,,y\n"
CLEAN_IDS = {"user": ["007", "8"], "item": ["café", None]}


def read_ids(path, wanted=("user", "item"), strict=True, **layout):
    """The ids of each wanted column, read split by split."""
    ids = {name: [] for name in wanted}
    for split in split_files(list_files(str(path), "path")):
        reader = FileReader(split.file, FileLayout(**layout), wanted, strict)
        for chunk in reader.read(split, dict.fromkeys(wanted, "a test")):
            with chunk.locate_errors():
                for name in wanted:
                    ids[name] += Column.of(chunk.table, name).ids().to_arrow().to_pylist()
    return ids
