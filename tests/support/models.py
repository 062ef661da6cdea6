"""Loads registered models and compares their scores."""

import numpy as np
import pyarrow as pa

import recmill


def registered_model(project, train_result, name="test", **options):
    """Loads the version that is named in the result of `Project.train`."""
    return recmill.load_model(f"models:/{name}/{train_result['version']}", project.load().tracking_uri, **options)


def assert_scores_alike(actual, expected, tolerance=1e-5):
    """Compares every column of scores that `actual` has."""
    assert actual.column_names
    expected = pa.table(expected)
    for name in actual.column_names:
        np.testing.assert_allclose(actual[name].to_pylist(), expected[name].to_pylist(), atol=tolerance, rtol=0)
