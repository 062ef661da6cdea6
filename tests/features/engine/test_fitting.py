"""The summaries that numeric features are fitted from."""

import numpy as np
import pyarrow as pa
import pytest

from features.columns.ragged import Ragged
from features.engine import fitting


def test_a_sample_for_quantiles_does_not_depend_on_how_rows_are_divided(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_SAMPLE_SIZE", 50)
    numbers = np.random.default_rng(0).random(999)
    row_ids = np.arange(999)

    def summarize(row_slice):
        return fitting.NumberSummary.of(Ragged.of(pa.array(numbers[row_slice])), row_ids[row_slice], with_sample=True)

    whole = summarize(slice(None))
    merged = summarize(slice(700, None)) + summarize(slice(0, 0)) + summarize(slice(700))
    assert whole.sample.tolist() == merged.sample.tolist()
    assert (merged.mean, merged.squared_deviations / 999) == pytest.approx((numbers.mean(), numbers.var()))
