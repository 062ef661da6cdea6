"""The data-quality gate, on manifests that are made up."""

from datetime import date, timedelta

import pytest

from features.config.feature_set import FeatureSet
from features.quality.gate import QualitySpec, find_faults
from features.store.manifest import ColumnRecord, Manifest

FEATURES = FeatureSet.parse({"features": {"price": {"type": "raw"}}})
FIRST_DAY = date(2025, 3, 1)


def manifest(number, rows=10_000, click_rate=0.1, null_rate=0.0, price_bin=1):
    columns = {
        "click": ColumnRecord(encoding="label", type="float", missing=0, values=rows, sum=click_rate * rows),
        "price": ColumnRecord(encoding="dense", type="float", missing=0, values=rows, histogram={price_bin: rows}),
    }
    return Manifest.model_construct(
        day=FIRST_DAY + timedelta(number),
        rows=rows,
        columns=columns,
        nulls={"price": int(null_rate * rows)},
        spec={"labels": {"click": "click"}, "features": FEATURES.feature_specs()},
        maps={},
        past={},
        fit_fingerprints={},
    )


def faults_of_last_day(manifests, bad_days=None):
    by_day = {manifest.day: manifest for manifest in manifests}
    return find_faults(max(by_day), by_day, QualitySpec(), FEATURES, bad_days or {}, accepted=[])


WEEK = [manifest(number) for number in range(7)]
CHANGES = [
    ({"rows": 3000}, "it has 3,000 rows, 30% of the usual 10,000 (quality.min_row_ratio)"),
    ({"rows": 40_000}, "it has 40,000 rows, 400% of the usual 10,000 (quality.max_row_ratio)"),
    ({"click_rate": 0.5}, "the mean of click is 0.5, and usually 0.1 (quality.max_label_ratio of click)"),
    ({"null_rate": 0.5}, "price is null in 50% of the rows, and usually in 0% (quality.max_null_rise of price)"),
    ({"price_bin": 9}, "(quality.max_drift of price)"),
]


def test_a_day_like_the_others_passes():
    assert faults_of_last_day([*WEEK, manifest(7)]) == []


@pytest.mark.parametrize(("change", "ending"), CHANGES)
def test_a_sudden_change_is_a_fault(change, ending):
    (fault,) = faults_of_last_day([*WEEK, manifest(7, **change)])
    assert fault.endswith(ending)


@pytest.mark.parametrize("change", [change for change, _ in CHANGES])
def test_a_day_like_the_same_weekday_before_passes(change):
    assert faults_of_last_day([manifest(0, **change), *WEEK[1:], manifest(7, **change)]) == []


def test_a_broken_day_does_not_excuse_the_next_with_the_same_fault():
    broken = manifest(7, click_rate=0.5)
    reasons = faults_of_last_day([*WEEK, broken])
    assert faults_of_last_day([*WEEK, broken, manifest(8, click_rate=0.5)], bad_days={broken.day: reasons}) == reasons
