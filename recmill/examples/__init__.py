"""Example pipeline files, and the data that they run on."""

from pathlib import Path


def place_pipeline(example: str, folder: Path) -> Path:
    """Writes an example in a folder, unless it is there, and may have been edited.

    A data set's first is `pipeline.yaml`. Another, such as `kuairand_tasks`, is `tasks.yaml`.
    """
    target = folder / f"{example.partition('_')[2] or 'pipeline'}.yaml"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        target.write_bytes(Path(__file__).with_name(f"{example}.yaml").read_bytes())
    return target
