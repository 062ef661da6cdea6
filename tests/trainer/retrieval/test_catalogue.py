"""What training and evaluation know of the items on each day."""

import numpy as np
import pytest

from features.runtime.errors import RecmillError
from tests.support.models import registered_model
from tests.support.project import DAY1, DAY2, DAY3, DAY4, hash_key
from tests.support.simulated.tastes import CATALOGUE_SIZE, raw_events
from trainer.retrieval.catalogue import CatalogueBuilder


def test_an_items_point_in_time_feature_never_sees_the_day_that_it_is_used_on(tastes, monkeypatch):
    total_views_by_build = []
    real_build = CatalogueBuilder.build

    def recording_build(builder, dates, *arguments):
        catalogue = real_build(builder, dates, *arguments)
        total_views_by_build.append((str(dates.day), round(np.expm1(catalogue.stored["views"].to_numpy()).sum())))
        return catalogue

    monkeypatch.setattr(CatalogueBuilder, "build", recording_build)
    result = tastes.train("catalogue.features=[shelf, views]")
    cumulative_views = np.cumsum(
        [0, *(sum(bool(row["item"]) for row in raw_events(tastes, day)) for day in (DAY1, DAY2, DAY3, DAY4))]
    )
    # Three days of training, the holdout, and the export, which is for the day after.
    assert total_views_by_build == list(zip((DAY1, DAY2, DAY3, DAY4, DAY4), cumulative_views, strict=True))
    assert result["export"]["items"] == CATALOGUE_SIZE
    with pytest.raises(RecmillError, match="views changes from day to day"):
        tastes.train("catalogue.features=[shelf, views]", "train.epochs=2")


@pytest.mark.slow
def test_the_holdouts_events_do_not_leak_into_item_features(project):
    """Each day has new items, and only events give an item its brand. A leaked brand would mark the clicked items."""
    for number, day in enumerate((DAY1, DAY2, DAY3)):
        project.write_events(
            day, user=np.arange(600) % 30, item=np.arange(600) // 2 % 10 + 10 * number, brand=["acme"] * 600
        )
    project.write("items.parquet", {"item": range(300)})
    ids = {"type": "id", "zch": {"size": 64}}
    project.configure(
        source={"path": "events/{dt}", "joins": [{"path": "items.parquet", "key": "item"}]},
        features={"user": ids, "item": ids, "brand": ids | {"since": DAY2}},
        catalogue={"item": "item", "features": ["brand"]},
        retrieval={"user": "user", "k": 30},
        model={"type": "dssm", "embedding_dim": 8},
        train={"batch_size": 32, "precision": "bf16"},
    ).fg()
    result = project.train()
    lists = project.holdout_scores(result)["items"].to_pylist()
    assert result["metrics"]["recall_at_30"] < 0.4 and len(lists) == 15
    assert project.train("catalogue.items=events", restart=True)["metrics"]["recall_at_30"] == 0


def test_a_window_of_one_day_still_knows_yesterdays_seen_items(tastes):
    result = tastes.train("catalogue.days=1", "model.groups.item=[item]")
    users = dict(zip(*(tastes.stored_columns(DAY4)[name] for name in ("__row_id", "user__key")), strict=True))
    seen = {(hash_key(row["user"]), row["item"]) for row in raw_events(tastes, DAY3) if row["clicked"]}
    recommended = {
        (users[row["__row_id"]], item) for row in tastes.holdout_scores(result).to_pylist() for item in row["items"]
    }
    assert len(recommended) > 500 and not recommended & seen
    assert registered_model(tastes, result).items.rows.column_names == ["item", "colours"]
