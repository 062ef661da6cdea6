"""Copies the example pipeline files of this folder to where a user can run and edit them."""

from pathlib import Path

from recmill.schema import write_schema_beside


def copy_example_pipeline(example: str, folder: Path) -> Path:
    """Returns the copy's path. An existing copy is left alone, as the user may have edited it.

    `kuairand` becomes `pipeline.yaml`, and a variant such as `kuairand_tasks` becomes `tasks.yaml`.
    """
    target = folder / f"{example.partition('_')[2] or 'pipeline'}.yaml"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        text = Path(__file__).with_name(f"{example}.yaml").read_text(encoding="utf-8")
        target.write_text(write_schema_beside(target) + text, encoding="utf-8")
    return target
