"""How the stored rows are divided in time between training and the holdout."""

from datetime import UTC, datetime

import pytest

from features.columns.days import Days
from features.runtime.errors import RecmillError
from tests.support.project import DAY1, DAY2, DAY3, DAY4
from tests.support.simulated.shop import DAY_ROWS
from trainer.config.segments import TrainedDay
from trainer.data import reader
from trainer.data.holdout import divide_by_time
from trainer.data.read_plan import row_groups


def divided(project, holdout, trained=None, **days):
    """The ids of the rows to train on and of the holdout; and the training, as a checkpoint would note it."""
    store, manifests = project.store, project.store.manifests()
    division = divide_by_time(manifests, Days.parse(**days), holdout, "UTC", trained or {}, store)
    parts = []
    for segments in (division.train, division.holdout):
        tables = reader.read(store, row_groups(segments, manifests), ["__row_id"])
        parts.append([row for table in tables for row in table["__row_id"].to_pylist()])
    return *parts, (trained or {}) | {segment.day: TrainedDay("", segment.stop) for segment in division.train}


@pytest.mark.parametrize(
    ("holdout", "first"),
    [
        ("1d", datetime(2025, 3, 4)),
        ("3d", datetime(2025, 3, 2)),
        ("2h", datetime(2025, 3, 4, 22)),
        ("24h", datetime(2025, 3, 4)),
        ("30h", datetime(2025, 3, 3, 18)),
        ("0d", datetime(2030, 1, 1)),
        ("0h", datetime(2030, 1, 1)),
    ],
)
def test_the_holdout_is_the_newest_time(shared_shop, holdout, first):
    rows, (train, holdout_ids, _) = shared_shop.stored_columns(), divided(shared_shop, holdout)
    assert train + holdout_ids == rows["__row_id"]
    assert len(train) == sum(time < first.replace(tzinfo=UTC) for time in rows["__time"])


@pytest.mark.parametrize("share", [10, 25, 62.5])
def test_the_holdout_is_the_newest_share(shared_shop, share):
    train, holdout_ids, _ = divided(shared_shop, f"{share}%")
    assert train + holdout_ids == shared_shop.stored_columns()["__row_id"]
    assert len(holdout_ids) == round(4 * DAY_ROWS * share / 100)


@pytest.mark.parametrize("holdout", ["1d", "5h", "30h", "10%"])
def test_day_after_day_every_row_is_trained_on_once(shared_shop, holdout):
    trained_ids, holdout_ids, trained = divided(shared_shop, holdout, end=DAY2)
    for day in (DAY3, DAY3, DAY4):
        new, holdout_ids, trained = divided(shared_shop, holdout, trained, day=day)
        trained_ids += new
    assert trained_ids + holdout_ids == shared_shop.stored_columns()["__row_id"]


def test_trained_rows_are_never_held_out(shared_shop):
    *_, trained = divided(shared_shop, "2h")
    assert divided(shared_shop, "3d", trained)[:2] == ([], divided(shared_shop, "2h")[1])


def test_a_range_of_days_bounds_training_and_the_holdout(shared_shop):
    ids = {day: shared_shop.stored_columns(day)["__row_id"] for day in (DAY1, DAY2, DAY3)}
    train, holdout_ids, trained = divided(shared_shop, "1d", start=DAY2, end=DAY3)
    assert (train, holdout_ids) == (ids[DAY2], ids[DAY3])
    assert divided(shared_shop, "1d", trained)[0] == ids[DAY3]
    assert divided(shared_shop, "1d", day=DAY2)[:2] == (ids[DAY1], ids[DAY2])
    with pytest.raises(RecmillError, match="leaving none to train on"):
        divided(shared_shop, "4d")
    with pytest.raises(RecmillError, match="no rows for 2025-04-01"):
        divided(shared_shop, "1d", day="2025-04-01")
