"""The catalogue of items that the job tallies for retrieval."""

from datetime import date

import pytest

from features.runtime.errors import RecmillError
from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, hash_key
from trainer.retrieval.catalogue import CatalogueBuilder, CatalogueDates

FEATURES = {
    "user": {"type": "id", "zch": {"size": 8}},
    "item": {"type": "id", "zch": {"size": 8}},
    "price": {"type": "raw"},
    "weight": {"type": "raw"},
    "rating": {"type": "raw"},
}


def catalogue(project, day, *overrides, excluded_days=()):
    """The catalogue as of `day`, as {item id: (event count, price, weight, seller's rating)}."""
    data, day = project.load(*overrides).data, date.fromisoformat(day)
    names, excluded_days = data.catalogue.feature_names(data), list(map(date.fromisoformat, excluded_days))
    items = CatalogueBuilder(data, project.store, project.store.manifests(), excluded_days).build(
        CatalogueDates(day, day, day), data, names
    )
    ids = items.raw["item"].to_pylist()
    columns = (items.stored[name].to_pylist() for name in names[1:])
    assert items.keys.tolist() == items.stored["item__key"].to_pylist() == sorted(map(hash_key, ids))
    return dict(zip(ids, zip(items.event_counts.tolist(), *columns, strict=True), strict=True))


def test_a_catalogue_has_each_items_latest_values_and_the_side_tables_new_items(project):
    def write_day(number, name, items, prices, seconds):
        times = [DAY1_START + number * 86_400 + second for second in seconds]
        project.write_events(name, ts=times, user=[1] * len(items), item=items, price=prices, seller=["a"] * len(items))

    write_day(0, DAY1, [7, 7, 8, None], [1.0, 2.0, 3.0, 4.0], [5, 1, 1, 1])
    write_day(1, DAY2, ["8", "x y"], ["5", None], [0, 0])
    write_day(2, DAY3, ["7"], ["6"], [0])
    project.write("items.csv", "item,weight\n7,70\n9,90\n")
    project.write("sellers.csv", "seller,rating\na,4\n")
    joins = [{"path": "items.csv", "key": "item"}, {"path": "sellers.csv", "key": "seller"}]
    project.configure(
        source={"path": "events/{dt}", "time": "ts", "joins": joins},
        features=FEATURES,
        catalogue={"item": "item", "features": ["price", "weight", "rating"], "parts": 3},
    ).fg()

    side_table_only = {"9": (0, 0, 90, 0)}
    assert catalogue(project, DAY1) == {"7": (2, 1, 70, 4), "8": (1, 3, 0, 4)} | side_table_only
    assert catalogue(project, DAY3) == {"7": (3, 6, 70, 4), "8": (2, 5, 0, 4), "x y": (1, 0, 0, 4)} | side_table_only
    assert catalogue(project, DAY3, excluded_days=[DAY2]) == {"7": (3, 6, 70, 4), "8": (1, 3, 0, 4)} | side_table_only
    assert catalogue(project, DAY3, "catalogue.items=table") == {"7": (3, 6, 70, 4)} | side_table_only
    assert catalogue(project, DAY3, "catalogue.items=events", "catalogue.days=1") == {"7": (1, 6, 70, 4)}

    before_gc = catalogue(project, DAY3)
    project.gc()
    assert catalogue(project, DAY3) == before_gc
    project.gc("retention.days=1")
    assert [file.name[:10] for file in project.folder.glob("store/catalogue/item/*")] == [DAY3]


def test_several_items_in_a_row_are_refused(project):
    project.write_events(DAY1, user=[1, 2], item=[["a"], ["b", "c"]])
    with pytest.raises(RecmillError, match="column item: 1 of 2 values hold several items"):
        project.configure(features={name: FEATURES[name] for name in ("user", "item")}, catalogue="item").fg()
