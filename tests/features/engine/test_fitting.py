"""The summaries that numeric features are fitted from."""

import numpy as np
import pyarrow as pa
import pytest

from features.columns.ragged import Ragged
from features.engine import fitting


def test_a_sample_for_quantiles_does_not_depend_on_how_rows_are_divided(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_SAMPLE_SIZE", 50)
    numbers, ids = np.random.default_rng(0).random(999), np.arange(999)

    def summary(rows):
        return fitting.NumberSummary.of(Ragged.of(pa.array(numbers[rows])), ids[rows], True)

    whole, parts = summary(slice(None)), summary(slice(700, None)) + summary(slice(0, 0)) + summary(slice(700))
    assert whole.sample.tolist() == parts.sample.tolist()
    assert (parts.mean, parts.squared_deviations / 999) == pytest.approx((numbers.mean(), numbers.var()))
