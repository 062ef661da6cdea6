"""Merges a page's fragments of YAML into pipeline files."""

import tempfile
from pathlib import Path

import yaml

from features.config.pipeline_file import PipelineFile


def parse_yaml(text):
    """Parses the text as recmill parses a pipeline file, so an unknown section is an error."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.yaml")
        path.write_text(text)
        return PipelineFile.read(path).content


def merge(base, fragment):
    """Returns `base` with the fragment's keys. None removes a key, and a mapping of another `type` replaces it."""
    if not (isinstance(base, dict) and isinstance(fragment, dict)):
        return fragment
    if "type" in base and fragment.get("type", base["type"]) != base["type"]:
        return fragment
    merged = base | {key: merge(base.get(key), value) for key, value in fragment.items()}
    return {key: value for key, value in merged.items() if value is not None or key not in fragment}


def write_merged(base_path, fragment_text, target_path):
    merged = merge(PipelineFile.read(base_path).content, parse_yaml(fragment_text))
    target_path.write_text(yaml.safe_dump(merged, sort_keys=False, allow_unicode=True))
    return target_path
