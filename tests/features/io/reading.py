"""A small log, and a function that reads any file as the feature job does."""

from features.columns.column import Column
from features.io.file_layout import FileLayout
from features.io.file_listing import list_files
from features.io.reader import FileReader
from features.io.splits import split_files

CLEAN_CSV = "user,item,note\n007,café,x\n8,,y\n"
CLEAN_IDS = {"user": ["007", "8"], "item": ["café", None]}


def read_ids(path, column_names=("user", "item"), strict=True, **layout):
    """Returns {column name: its ids as text}, reading the file split by split. `layout` has FileLayout's fields."""
    ids = {name: [] for name in column_names}
    for split in split_files(list_files(str(path), "path")):
        reader = FileReader(split.file, FileLayout(**layout), column_names, strict)
        for chunk in reader.read(split, dict.fromkeys(column_names, "a test")):
            with chunk.locate_errors():
                for name in column_names:
                    ids[name] += Column.of(chunk.table, name).ids().to_arrow().to_pylist()
    return ids
