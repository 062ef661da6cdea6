"""A second pipeline on the same store, and comparing its model with the first's."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from scipy.stats import norm
from sklearn.metrics import log_loss, roc_auc_score

import recmill
from features.columns.days import Days
from features.runtime.errors import RecmillError
from features.store.verdicts import VerdictLog
from recmill.api import commands, compare
from recmill.api.gc import collect_garbage
from recmill.api.readiness import readiness
from recmill.cli.views.metrics import show_comparison
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.project import DAY1, DAY2, DAY3, DAY4
from tests.support.simulated.shop import DAY_ROWS
from trainer.evaluation.paired_difference import auc_measure, difference, mean_measure


def experiment(shop, **sections):
    own = {
        "name": "trial",
        "features_from": "../pipeline.yaml",
        "features": ["user", "tags"],
        "model": {"type": "dlrm"},
    }
    own |= {"train": shop.sections["train"], "tracking": {"uri": "sqlite:///../mlflow.db", "report": False}}
    return shop.write("trials/trial.yaml", yaml.safe_dump(own | sections))


def test_an_experiment_trains_on_some_features_writes_only_its_own_and_gc_spares_its_days(shop):
    shop.train()
    before, trial = shop.snapshot(), commands.load(experiment(shop))
    assert commands.run(trial, Days.parse(end=DAY2))["trained_rows"] == DAY_ROWS
    assert checkpoint_records(shop, "trial")[-1]["inputs"] == [["user", "tags"], []]
    assert collect_garbage(trial)["expired_days"] == []
    new = {str(path.relative_to(shop.folder / "store")) for path in shop.snapshot().keys() - before.keys()}
    assert before.items() <= shop.snapshot().items() and all("trial" in own or own == "verdicts" for own in new)
    assert len(recmill.load_model("models:/trial/1", trial.tracking_uri).predict([{"user": 1, "item": "01"}])) == 1

    assert shop.gc("retention.days=1")["kept_for"] == {"trial": [DAY1, DAY2, DAY3], "test": [DAY3]}
    VerdictLog(shop.store, "test").add(shop.manifest(DAY2), "person", "excluded")
    assert [own["day"] for own in commands.train(trial, Days())["days"]] == [DAY3]
    assert readiness(trial.data, Days.parse("2025-03-05").start, None, 0)["reason"] == "test has not built it"
    with pytest.raises(RecmillError, match="builds no days"):
        commands.fg(trial, Days(), rebuild=True)


def test_a_history_works_without_the_feature_whose_table_it_shares(shop):
    shop.configure(features=shop.sections["features"] | {"seen": {"type": "history", "input": "items", "by": "user"}})
    shop.fg(rebuild=True)
    trial = commands.load(experiment(shop, features=["seen", "price"]))
    result = commands.train(trial, Days())
    assert checkpoint_records(shop, "trial")[-1]["inputs"] == [["seen"], ["price[0]"]]
    assert commands.evaluate(trial, Days())["metrics"] == pytest.approx(result["metrics"], abs=1e-5)
    assert len(recmill.load_model("models:/trial/1", trial.tracking_uri).predict([{"user": 1, "price": 1}])) == 1
    with pytest.raises(RecmillError, match="has changed since checkpoint"):
        commands.train(commands.load(experiment(shop, features=["seen", "price", "items"])), Days())


@pytest.mark.parametrize(
    ("sections", "problem"),
    [
        ({"features": ["usr"]}, 'stores no "usr". Did you mean "user"'),
        ({"features": {"user": {"type": "id"}}}, "a list of names"),
        ({"labels": {"a": "b"}}, "`labels` is that pipeline's"),
        ({"name": "test"}, "a `name` of its own"),
        ({"retention": {"days": 1}}, "for test to say"),
        ({"features_from": "../store"}, "name the pipeline file"),
        ({"features_from": "trial.yaml"}, "builds no features either"),
    ],
)
def test_an_experiment_cannot_say_what_the_store_holds(shop, sections, problem):
    with pytest.raises(RecmillError, match=problem):
        commands.load(experiment(shop, **sections))


def test_negatives_are_thinned_with_weights_and_never_in_the_counts_or_the_holdout(shop):
    thinned, plain = shop.train("source.sample.negatives=0.25"), shop.train("name=plain", "train.negative_rate=0.25")
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "plain"))
    assert thinned["eval_rows"] == DAY_ROWS and thinned["trained_rows"] == plain["trained_rows"] < 0.7 * 3 * DAY_ROWS
    assert shop.fg("source.sample.negatives=0.25", day=DAY4)["days"] == []


def test_two_models_are_compared_on_the_rows_that_neither_has_learnt(shop, capsys):
    shop.train(end=DAY3), commands.train(commands.load(trial := experiment(shop, train={"holdout": "6h"})), Days())
    found = compare.compare_models(str(shop.path), f"{trial}@1", Days(), slices=["click"], group="user")
    events = [row for row in shop_events(shop) if row["ts"] % 86_400 >= 18 * 3600]
    assert (found["a"], found["b"], found["days"], found["rows"]) == (
        "models:/test/1",
        "models:/trial/1",
        [DAY4],
        len(events),
    )

    labels, tracking = np.array([row["clicked"] for row in events]), shop.load().tracking_uri
    a, b = (recmill.load_model(found[own], tracking).predict(events)["score"].to_numpy() for own in "ab")
    for name, metric in (("auc", roc_auc_score), ("logloss", log_loss)):
        own = found["metrics"][name]
        assert [own["a"], own["b"]] == pytest.approx(
            [metric(labels, a), metric(labels, b)], abs=1e-3
        )  # rounding parts ties
        assert own["low"] < own["difference"] < own["high"]
    assert found["metrics"]["auc"]["high"] < 0  # without the item, it cannot see the signal
    clicks = found["slices"]["click"]["1"]
    assert (clicks["rows"], clicks["metrics"]["logloss"]["b"]) == (
        labels.sum(),
        pytest.approx(-np.log(b[labels]).mean(), abs=1e-5),
    )
    show_comparison(found)
    assert f"{found['metrics']['auc']['low']:+.4f} to" in capsys.readouterr().out

    same = compare.compare_models("models:/test/1", "models:/test/1", Days(), shop.path)
    assert (same["rows"], same["metrics"]["auc"]["low"], same["metrics"]["auc"]["high"]) == (2 * DAY_ROWS, 0, 0)
    with pytest.raises(RecmillError, match="are new to both"):
        compare.compare_models(str(shop.path), str(trial), Days.parse(DAY3))


def shop_events(shop):
    return pq.read_table(shop.folder / f"events/{DAY4}/part.parquet").to_pylist()


@pytest.mark.parametrize("metric", ["auc", "mean"])
def test_the_interval_covers_the_true_difference_95_times_in_100_though_a_users_rows_are_alike(metric):
    rng = np.random.default_rng(0)

    def trial(users):
        user = np.repeat(rng.integers(2**62, size=users), 8)
        labels = np.repeat(rng.random(users) < 0.5, 8)
        a, b = (
            labels * skill + np.repeat(rng.normal(size=users), 8) + rng.normal(size=len(user)) / 3 for skill in (1, 1.3)
        )
        measures = (auc_measure(labels, own) if metric == "auc" else mean_measure(own) for own in (a, b))
        return difference(*measures, user)

    truth = 0.15 if metric == "mean" else float(np.diff(norm.cdf(np.array([1, 1.3]) / np.sqrt(2 * (1 + 1 / 9))))[0])
    assert 0.9 <= np.mean([own["low"] <= truth <= own["high"] for own in map(trial, [150] * 200)]) <= 0.99
