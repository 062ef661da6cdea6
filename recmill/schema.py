"""The pipeline file's JSON Schema, with which editors complete and check keys.

`docgen` generates `pipeline.schema.json` from the pydantic models. It is shipped as a file, since the models' options
cannot be imported without torch.
"""

from pathlib import Path

SCHEMA_ID = "urn:recmill:pipeline"
SCHEMA_FILE = Path(__file__).with_name("pipeline.schema.json")


def write_schema(path: Path) -> None:
    """Writes the schema. It replaces a schema of recmill's, but no other file."""
    from features.runtime.errors import RecmillError

    if _is_users_file(path):
        raise RecmillError(f"{path} exists already, and is not recmill's schema. Name another file with --output.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(SCHEMA_FILE.read_bytes())


def write_schema_beside(pipeline: Path) -> str:
    """Writes the schema into a new pipeline file's folder, and returns the first line that points editors at it.

    If another file has the schema's name, that file is left alone and the line is empty.
    """
    path = pipeline.with_name(SCHEMA_FILE.name)
    if _is_users_file(path):
        return ""
    write_schema(path)
    return f"# yaml-language-server: $schema={path.name}\n"


def _is_users_file(path: Path) -> bool:
    if not path.is_file():
        return path.exists() or path.is_symlink()
    with path.open("rb") as file:
        return f'"$id": "{SCHEMA_ID}"'.encode() not in file.read(200)
