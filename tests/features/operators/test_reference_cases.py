"""Every type against a file of cases that another implementation computed."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pytest

from recmill import transform


def test_each_case_gives_its_expected_values():
    """One JSON case a line, with a `feature`, its input `rows` and the `expected` values of each."""
    path = Path(os.environ.get("RECMILL_CASES", Path(__file__).parents[4] / "shared/cases/features.jsonl"))
    if not path.exists():
        pytest.skip("needs a file of cases, named by RECMILL_CASES")

    def flat(value):
        """Flattens nested lists for pytest.approx, and marks their bounds with brackets."""
        return [part for item in value for part in ("[", *flat(item), "]")] if isinstance(value, list) else [value]

    for case in map(json.loads, path.read_text().splitlines()):
        for row, expected in zip(case["rows"], case["expected"], strict=True):
            maps = {
                name: pa.array([list(cell.items())], pa.map_(pa.string(), pa.float64()))
                for name, cell in row.items()
                if isinstance(cell, dict)
            }
            (stored,) = transform(
                {"f": case["feature"]}, {name: [cell] for name, cell in row.items()} | maps
            ).to_pylist()
            values = stored["f"]
            if not isinstance(values, list):
                values = [] if values is None else [values]
            if isinstance(expected, dict):
                assert dict(zip(map(str, values), stored["f__weight"], strict=True)) == expected, case["name"]
            else:
                assert flat(values) == pytest.approx(flat(expected), abs=1e-6), case["name"]
