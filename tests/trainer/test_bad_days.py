import json
import shutil
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import recmill
from features.columns.days import Days
from features.store.staleness import stale_days
from recmill import RecmillError
from recmill.api import commands
from recmill.api.day_quality import accept, check_quality
from recmill.cli import app
from tests.support.checkpoints import assert_same_tensors, read_checkpoint
from tests.support.project import DAY1, DAY2, DAY3, DAY4, nth_day
from tests.support.simulated.shop import half_the_rows, shuffled_labels, spoil, with_column, write_day
from trainer.tracking.connection import connected
from trainer.tracking.registry import Registry

DAY5, DAY6 = nth_day(4), nth_day(5)


@pytest.fixture(scope="module")
def stores(built, tmp_path_factory):
    """Six days. `bad` has shuffled labels on the fourth."""
    sound = built.copy_to(tmp_path_factory.mktemp("days") / "sound")
    write_day(sound, 4), write_day(sound, 5), sound.fg()
    bad = sound.copy_to(sound.folder.with_name("bad"))
    spoil(bad, DAY4, shuffled_labels), bad.fg(day=DAY4)
    return {"sound": sound, "bad": bad}


@pytest.fixture
def begun(stores, tmp_path):
    def begin(kind, *overrides):
        project = stores[kind].copy_to(tmp_path / kind)
        assert daily(project, DAY3, *overrides)["promoted"]
        return project

    return begin


def daily(project, day, *overrides):
    trained = project.train(*overrides, end=day, scheduled=True)
    return trained | commands.promote(project.load(*overrides), scheduled=True)


def learnt(project, alias="champion"):
    return sorted(map(str, recmill.load_model(f"models:/test@{alias}", project.load().tracking_uri).record.trained))


def test_a_shuffled_day_is_refused_and_holds_training_until_it_is_a_gap(begun):
    project = begun("bad")
    assert check_quality(project.load(), Days.parse(DAY4))["passed"]
    refused = daily(project, DAY4)
    assert (refused["promoted"], refused["champion"], refused["held"]) == (False, 1, [DAY4])
    assert "near chance" in refused["reason"] and f"{DAY4} was found broken" in refused["alert"]
    version = Registry(project.load()).version(2)
    assert (version.tags["gate"], version.tags["gate_champion"], version.tags["gate_rows"]) == ("refused", "1", "1503")
    stored = Registry(project.load()).read_json(version.run_id, "gate.json")
    assert stored["champion"]["metrics"]["auc"] == refused["champion_auc"] == pytest.approx(0.5, abs=0.05)

    before = project.snapshot()
    for held in (daily(project, DAY4), daily(project, DAY5), project.train() | {"champion": 1}):
        assert (held["version"], held["champion"], held["trained_rows"]) == (2, 1, 0)
    assert project.snapshot() == before
    assert {own["day"]: own["state"] for own in project.status()["days"]}[DAY4] == "broken"

    assert commands.promote(project.load(), force=True)["champion"] == 2  # which clears no day
    assert daily(project, DAY6)["held"] == [DAY4]
    project.write("items.csv", (project.folder / "items.csv").read_text().replace("a|b", "b"))
    assert project.fg(f"source.gaps={DAY4}", day=DAY4)["days"] == [DAY4]
    after = daily(project, DAY6, f"source.gaps={DAY4}")
    assert (after["promoted"], after["held"], after["alert"]) == (True, [], None)
    assert learnt(project) == [DAY1, DAY2, DAY3, DAY5]


def test_a_day_that_no_gate_saw_is_vetted_and_can_be_accepted(begun):
    project = begun("bad")
    assert daily(project, DAY6)["held"] == [DAY4]
    assert max(learnt(project)) <= DAY3
    accept(project.load().data, Days.parse(DAY4))
    assert daily(project, DAY6)["held"] == []
    assert project.status()["checkpoints"]["test"]["trained_to"] == DAY5


def test_what_was_learnt_of_a_broken_day_is_unlearnt_when_it_is_mended(begun, stores):
    hours, clean = "train.holdout=12h", begun("sound", "train.holdout=12h")
    project = begun("bad", hours)
    project.train(hours, end=DAY4)  # by hand, so nothing vets the day's first half
    assert commands.promote(project.load(hours))["held"] == [DAY4]
    assert "has trained on" in commands.promote(project.load(hours))["reason"]

    shutil.copy(stores["sound"].folder / f"events/{DAY4}/part.parquet", project.folder / f"events/{DAY4}")
    project.fg(day=DAY4)
    assert daily(project, DAY5, hours)["promoted"] and daily(clean, DAY5, hours)["promoted"]
    assert_same_tensors(read_checkpoint(project), read_checkpoint(clean))


@pytest.mark.parametrize("crowned", [False, True])
def test_a_shuffled_day_from_before_any_good_champion_is_found_in_hindsight(stores, tmp_path, crowned):
    project = stores["bad"].copy_to(tmp_path / "bad")
    project.train(end=DAY4)
    assert commands.promote(project.load("promote.min_auc=0.6"), force=crowned)["promoted"] is crowned
    refused = daily(project, DAY5)
    assert (refused["promoted"], refused["held"]) == (False, [DAY4])
    assert daily(project, DAY6, f"source.gaps={DAY4}")["promoted"] and DAY4 not in learnt(project)


def test_a_schedule_begins_anew_if_every_checkpoint_has_learnt_a_bad_day(shop):
    spoil(shop, DAY3, half_the_rows), shop.fg(day=DAY3), shop.train()
    assert not check_quality(shop.load(), Days.parse(DAY3))["passed"]
    with pytest.raises(RecmillError, match="none from before is left"):
        shop.train(f"source.gaps={DAY3}")
    assert daily(shop, DAY4, f"source.gaps={DAY3}")["promoted"] and learnt(shop) == [DAY1, DAY2]


def test_run_holds_each_of_two_halved_days(shop):
    shop.configure(quality={}).train()
    for number in (4, 5):
        write_day(shop, number), spoil(shop, nth_day(number), half_the_rows)
    assert commands.run(shop.load(), Days())["held"] == [DAY5, DAY6]


def test_a_challenger_that_is_merely_no_better_holds_nothing(begun):
    project = begun("sound")
    strict = ["promote.rules=[{min_gain: 0.3}, {slice: click, metric: logloss, max_loss: 9}]"]
    refused = daily(project, DAY4, *strict)
    assert (refused["promoted"], refused["held"]) == (False, []) and "promote.rules.0" in refused["alert"]
    assert "rules.1" not in refused["alert"]
    assert daily(project, DAY5)["promoted"] and learnt(project) == [DAY1, DAY2, DAY3, DAY4]


def test_a_schedule_may_begin_with_one_day_and_go_back_to_an_old_one(shop):
    assert (first := daily(shop, DAY1, "train.holdout=2d"))["version"] is None and not first["promoted"]
    assert daily(shop, DAY4, "train.holdout=2d")["version"] == 1
    assert [daily(shop, day, "train.holdout=2d")["version"] for day in (DAY3, DAY2, DAY4)] == [1, 1, 1]
    assert shop.train(start=DAY3, restart=True)["version"] == daily(shop, DAY1)["version"] == 2


def test_rollback_restores_the_alias_and_rewinds_training(begun):
    project, kept = begun("sound"), "train.checkpoint.keep_last=1"
    assert [daily(project, day, kept)["champion"] for day in (DAY4, DAY5, DAY6)] == [2, 3, 4]
    for options, message in [
        ({"to": 3, "exclude": [DAY4]}, f"Version 3 has trained on {DAY4}"),
        ({"exclude": [DAY1]}, "no former champion"),
        ({"exclude": ["2024-01-01"]}, "does not have"),
        ({"exclude": ["yesterday"]}, "not a day"),
        ({"to": 9}, "not found"),
    ]:
        with pytest.raises(RecmillError, match=message):
            commands.rollback(project.load(), **options)

    assert commands.rollback(project.load())["champion"] == 3
    done = CliRunner().invoke(app, ["rollback", str(project.path), "--exclude", f"{DAY4}..{DAY4}", "--json"])
    assert json.loads(done.stdout) == {"champion": 2, "replaced": 3, "checkpoint": 2, "excluded": [DAY4]}
    assert commands.promote(project.load())["reason"] == "it has been rolled back"
    assert daily(project, DAY6, kept)["champion"] == 5 and learnt(project) == [DAY1, DAY2, DAY3, DAY5]

    shutil.rmtree(project.folder / f"store/features/dt={DAY4}")
    for day in (DAY3, DAY4, DAY6):
        project.train("name=never", end=day)
    assert_same_tensors(read_checkpoint(project), read_checkpoint(project, "never"))


def test_gc_expires_versions_but_none_that_may_be_wanted(begun):
    project = begun("sound")
    for day in (DAY4, DAY5, DAY6):
        daily(project, day)
    for _ in range(3):
        commands.export(project.load())
    registry, rules = Registry(project.load()), ("retention={versions: 1, checkpoints: 1}", "promote.keep_champions=1")
    with connected(registry.uri) as client:
        client.set_registered_model_alias("test", "canary", "5")
        client.set_registered_model_alias("test", "old", "1")
    project.gc("retention.checkpoints=1", "promote.keep_champions=2")
    assert len(list(project.folder.glob("store/checkpoints/test/0*"))) == 4
    with connected(registry.uri) as client:
        client.delete_registered_model_alias("test", "old")
    assert project.gc(*rules, dry_run=True)["expired_versions"] == [1, 2, 6] and len(registry.versions()) == 7
    assert project.gc(*rules)["expired_versions"] == [1, 2, 6]
    assert [version.number for version in registry.versions()] == [7, 5, 4, 3]
    assert len(list(project.folder.glob("mlartifacts/**/dense.safetensors"))) == 4
    assert len(list(project.folder.glob("store/checkpoints/test/0*"))) == 2
    assert commands.rollback(project.load()) == {"champion": 3, "replaced": 4, "checkpoint": 3, "excluded": []}
    assert project.train()["trained_rows"] == 1503


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (half_the_rows, "751 rows, 50% of the usual 1,503 (quality.min_row_ratio)"),
        (lambda t: with_column(t, "price", pa.nulls(len(t), pa.float64())), "price is null in 100%"),
        (lambda t: with_column(t, "price", pc.multiply(t["price"], 100)), "price has drifted"),
        (lambda t: with_column(t, "user", pa.array(range(len(t)))), "of the ids of user have no row"),
        (lambda t: with_column(t, "user", pa.repeat("guest", len(t))), "user has drifted"),
        (lambda t: with_column(t, "clicked", pa.repeat(False, len(t))), "the mean of click is 0,"),
    ],
    ids=["rows", "nulls", "drift", "unknown", "one id", "label"],
)
def test_the_quality_gate_holds_training_until_the_day_is_mended(shop, change, fault):
    assert check_quality(shop.load(), Days.parse(start=DAY1))["passed"]
    mend = spoil(shop, DAY3, change)
    shop.fg(day=DAY3)
    done = CliRunner().invoke(app, ["quality", str(shop.path), "--date", DAY3, "--json"])
    assert done.exit_code == 3 and fault in " ".join(json.loads(done.stdout)["days"][DAY3]["faults"])
    assert check_quality(shop.load(), Days())["passed"]
    if change is half_the_rows:
        assert (shop.train()["held"], shop.status()["checkpoints"]["test"]["trained_to"]) == ([DAY3], DAY1)
        assert check_quality(shop.load("quality.min_row_ratio=0.4"), Days.parse(DAY3))["passed"]
        assert not check_quality(shop.load(), Days.parse(DAY3))["passed"]
        mend(), shop.fg(day=DAY3)
        assert (shop.train()["held"], shop.status()["checkpoints"]["test"]["trained_to"]) == ([], DAY3)


def test_a_day_that_is_set_aside_leaves_the_point_in_time_features(project):
    features = {"user": {"type": "id", "zch": {"size": 64}}, "eager": {"type": "rate", "input": "click", "by": "user"}}
    project.configure(source={"path": "events/{dt}", "time": "ts"}, features=features)
    for number in range(3):
        write_day(project, number)
    spoil(project, DAY2, half_the_rows), project.fg()
    with_it, gap = project.rows(DAY3)["eager"], f"source.gaps={DAY2}"
    assert not check_quality(project.load(), Days.parse(DAY2))["passed"]

    assert project.fg(gap)["days"] == [DAY3] and not stale_days(project.store.manifests())
    project.gc(gap), project.fg(gap, "store=never")
    never = pq.read_table(project.folder / f"never/features/dt={DAY3}")["eager"].to_pylist()
    assert project.rows(DAY3)["eager"] == never != with_it
    assert project.store.manifests()[date.fromisoformat(DAY2)].rows == 751 and project.fg(gap)["days"] == []

    accept(project.load().data, Days.parse(DAY2))
    assert project.fg()["days"] == [DAY2, DAY3] and project.rows(DAY3)["eager"] == with_it
