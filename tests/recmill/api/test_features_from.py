"""`features_from`: an experiment is a second pipeline that trains on the first pipeline's store."""

import pytest

import recmill
from features.columns.days import Days
from features.runtime.errors import RecmillError
from features.store.verdicts import VerdictLog
from recmill.api import commands
from recmill.api.gc import collect_garbage
from recmill.api.readiness import readiness
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.project import DAY1, DAY2, DAY3, DAY4
from tests.support.simulated.shop import DAY_ROWS, write_experiment


@pytest.mark.slow
def test_an_experiment_trains_on_some_features_leaves_upstream_files_alone_and_gc_keeps_its_days(shop):
    shop.train()
    before = shop.store_snapshot()
    experiment = commands.load_pipeline(write_experiment(shop))
    assert commands.run(experiment, Days.parse(end=DAY2))["trained_rows"] == DAY_ROWS
    assert checkpoint_records(shop, "trial")[-1]["inputs"] == [["user", "tags"], []]
    assert collect_garbage(experiment)["expired_days"] == []
    new_paths = {str(path.relative_to(shop.folder / "store")) for path in shop.store_snapshot().keys() - before.keys()}
    assert before.items() <= shop.store_snapshot().items() and all(
        "trial" in entry or entry == "verdicts" for entry in new_paths
    )
    assert len(recmill.load_model("models:/trial/1", experiment.tracking_uri).predict([{"user": 1, "item": "01"}])) == 1

    assert shop.gc("retention.days=1")["kept_for"] == {"trial": [DAY1, DAY2, DAY3], "test": [DAY3]}
    VerdictLog(shop.store, "test").add(shop.manifest(DAY2), "person", "excluded")
    assert [entry["day"] for entry in commands.train(experiment, Days())["days"]] == [DAY3]
    assert readiness(experiment.data, Days.parse("2025-03-05").start, None, 0)["reason"] == "test has not built it"
    with pytest.raises(RecmillError, match="builds no days"):
        commands.fg(experiment, Days(), rebuild=True)


@pytest.mark.slow
def test_a_history_works_without_the_feature_whose_table_it_shares(shop):
    shop.configure(features=shop.sections["features"] | {"seen": {"type": "history", "input": "items", "by": "user"}})
    shop.fg(rebuild=True)
    experiment = commands.load_pipeline(write_experiment(shop, features=["seen", "price"]))
    result = commands.train(experiment, Days())
    assert checkpoint_records(shop, "trial")[-1]["inputs"] == [["seen"], ["price[0]"]]
    assert commands.evaluate(experiment, Days())["metrics"] == pytest.approx(result["metrics"], abs=1e-5)
    assert len(recmill.load_model("models:/trial/1", experiment.tracking_uri).predict([{"user": 1, "price": 1}])) == 1
    with pytest.raises(RecmillError, match="has changed since checkpoint"):
        commands.train(commands.load_pipeline(write_experiment(shop, features=["seen", "price", "items"])), Days())


@pytest.mark.parametrize(
    ("sections", "problem"),
    [
        ({"features": ["usr"]}, 'stores no "usr". Did you mean "user"'),
        ({"features": {"user": {"type": "id"}}}, "a list of names"),
        ({"labels": {"a": "b"}}, "`labels` comes from the other pipeline"),
        ({"name": "test"}, "a `name` that differs from test"),
        ({"retention": {"days": 1}}, "set days and map_days in test"),
        ({"features_from": "../store"}, "name the pipeline file"),
        ({"features_from": "trial.yaml"}, "uses features_from too"),
    ],
)
def test_an_experiment_cannot_redefine_the_upstream_store(shop, sections, problem):
    with pytest.raises(RecmillError, match=problem):
        commands.load_pipeline(write_experiment(shop, **sections))


def test_negatives_are_thinned_with_weights_and_never_in_the_counts_or_the_holdout(shop):
    thinned = shop.fit("source.sample.negatives=0.25")
    plain = shop.fit("name=plain", "train.negative_rate=0.25")
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "plain"))
    assert thinned["eval_rows"] == DAY_ROWS and thinned["trained_rows"] == plain["trained_rows"] < 0.7 * 3 * DAY_ROWS
    assert shop.fg("source.sample.negatives=0.25", day=DAY4)["days"] == []
