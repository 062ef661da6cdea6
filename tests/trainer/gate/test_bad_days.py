"""A daily schedule keeps a broken day out of the champion, until the day is mended, accepted or made a gap."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from features.columns.days import Days
from recmill import RecmillError
from recmill.api import commands
from recmill.api.day_quality import accept, check_quality
from recmill.cli import app
from tests.support.checkpoints import assert_same_tensors, read_checkpoint
from tests.support.project import DAY1, DAY2, DAY3, DAY4, nth_day
from tests.support.simulated.shop import half_the_rows, shuffled_labels, spoil, write_day
from trainer.tracking.connection import connected
from trainer.tracking.registry import Registry

DAY5 = nth_day(4)
DAY6 = nth_day(5)


@pytest.fixture(scope="module")
def stores(shared_shop, tmp_path_factory):
    """Two six-day shops by name: `sound`, and `bad`, whose fourth day has shuffled labels."""
    sound = shared_shop.copy_to(tmp_path_factory.mktemp("days") / "sound")
    write_day(sound, 4)
    write_day(sound, 5)
    sound.fg()
    bad = sound.copy_to(sound.folder.with_name("bad"))
    spoil(bad, DAY4, shuffled_labels)
    bad.fg(day=DAY4)
    return {"sound": sound, "bad": bad}


@pytest.fixture
def start_schedule(stores, tmp_path):
    """A function that copies one of the stores, and gives it a champion as of the third day."""

    def begin(kind, *overrides):
        project = stores[kind].copy_to(tmp_path / kind)
        assert run_day(project, DAY3, *overrides)["promoted"]
        return project

    return begin


def run_day(project, day, *overrides):
    """Trains and promotes as the schedule does on that day. Returns both results in one dict."""
    trained = project.train(*overrides, end=day, scheduled=True)
    return trained | commands.promote(project.load(*overrides), scheduled=True)


def champion_days(project):
    """The days that the champion has trained on."""
    registry = Registry(project.load())
    return sorted(map(str, registry.export(registry.champion()).record.trained))


@pytest.mark.slow
def test_a_shuffled_day_is_refused_and_holds_training_until_it_is_a_gap(start_schedule):
    project = start_schedule("bad")
    assert check_quality(project.load(), Days.parse(DAY4))["passed"]
    refused = run_day(project, DAY4)
    assert (refused["promoted"], refused["champion"], refused["held"]) == (False, 1, [DAY4])
    assert "near chance" in refused["reason"] and f"{DAY4} was found broken" in refused["alert"]
    version = Registry(project.load()).version(2)
    assert (version.tags["gate"], version.tags["gate_champion"], version.tags["gate_rows"]) == ("refused", "1", "1503")
    stored = Registry(project.load()).read_json(version.run_id, "gate.json")
    assert stored["champion"]["metrics"]["auc"] == refused["champion_auc"] == pytest.approx(0.5, abs=0.05)

    before = project.store_snapshot()
    for result in (run_day(project, DAY4), run_day(project, DAY5), project.train() | {"champion": 1}):
        assert (result["version"], result["champion"], result["trained_rows"]) == (2, 1, 0)
    assert project.store_snapshot() == before
    assert {day["day"]: day["state"] for day in project.status()["days"]}[DAY4] == "broken"

    assert commands.promote(project.load(), force=True)["champion"] == 2  # which clears no day
    assert run_day(project, DAY6)["held"] == [DAY4]
    project.write("items.csv", (project.folder / "items.csv").read_text().replace("a|b", "b"))
    assert project.fg(f"source.gaps={DAY4}", day=DAY4)["days"] == [DAY4]
    after = run_day(project, DAY6, f"source.gaps={DAY4}")
    assert (after["promoted"], after["held"], after["alert"]) == (True, [], None)
    assert champion_days(project) == [DAY1, DAY2, DAY3, DAY5]


@pytest.mark.slow
def test_a_broken_day_that_was_never_a_holdout_still_holds_training_until_accepted(start_schedule):
    project = start_schedule("bad")
    assert run_day(project, DAY6)["held"] == [DAY4]
    assert max(champion_days(project)) <= DAY3
    accept(project.load().data, Days.parse(DAY4))
    assert run_day(project, DAY6)["held"] == []
    assert project.status()["checkpoints"]["test"]["trained_to"] == DAY5


@pytest.mark.slow
def test_mending_a_broken_day_rewinds_training_to_give_the_clean_weights(start_schedule, stores):
    half_day_holdout = "train.holdout=12h"
    clean = start_schedule("sound", "train.holdout=12h")
    project = start_schedule("bad", half_day_holdout)
    project.train(half_day_holdout, end=DAY4)  # by hand, so nothing vets the day's first half
    assert commands.promote(project.load(half_day_holdout))["held"] == [DAY4]
    assert "has trained on" in commands.promote(project.load(half_day_holdout))["reason"]

    shutil.copy(stores["sound"].folder / f"events/{DAY4}/part.parquet", project.folder / f"events/{DAY4}")
    project.fg(day=DAY4)
    assert run_day(project, DAY5, half_day_holdout)["promoted"] and run_day(clean, DAY5, half_day_holdout)["promoted"]
    assert_same_tensors(read_checkpoint(project), read_checkpoint(clean))


@pytest.mark.slow
@pytest.mark.parametrize("forced", [False, True])
def test_a_shuffled_day_from_before_any_good_champion_is_found_in_hindsight(stores, tmp_path, forced):
    project = stores["bad"].copy_to(tmp_path / "bad")
    project.train(end=DAY4)
    assert commands.promote(project.load("promote.min_auc=0.6"), force=forced)["promoted"] is forced
    refused = run_day(project, DAY5)
    assert (refused["promoted"], refused["held"]) == (False, [DAY4])
    assert run_day(project, DAY6, f"source.gaps={DAY4}")["promoted"] and DAY4 not in champion_days(project)


@pytest.mark.slow
def test_a_schedule_begins_anew_if_every_checkpoint_has_learnt_a_bad_day(shop):
    spoil(shop, DAY3, half_the_rows)
    shop.fg(day=DAY3)
    shop.train()
    assert not check_quality(shop.load(), Days.parse(DAY3))["passed"]
    with pytest.raises(RecmillError, match="no earlier checkpoint is left"):
        shop.train(f"source.gaps={DAY3}")
    assert run_day(shop, DAY4, f"source.gaps={DAY3}")["promoted"] and champion_days(shop) == [DAY1, DAY2]


@pytest.mark.slow
def test_a_challenger_that_is_merely_no_better_does_not_hold_training(start_schedule):
    project = start_schedule("sound")
    strict = ["promote.rules=[{min_gain: 0.3}, {slice: click, metric: logloss, max_loss: 9}]"]
    refused = run_day(project, DAY4, *strict)
    assert (refused["promoted"], refused["held"]) == (False, []) and "promote.rules.0" in refused["alert"]
    assert "rules.1" not in refused["alert"]
    assert run_day(project, DAY5)["promoted"] and champion_days(project) == [DAY1, DAY2, DAY3, DAY4]


@pytest.mark.slow
def test_a_schedule_may_begin_with_one_day_and_go_back_to_an_old_one(shop):
    assert (first := run_day(shop, DAY1, "train.holdout=2d"))["version"] is None and not first["promoted"]
    assert run_day(shop, DAY4, "train.holdout=2d")["version"] == 1
    assert [run_day(shop, day, "train.holdout=2d")["version"] for day in (DAY3, DAY2, DAY4)] == [1, 1, 1]
    assert shop.train(start=DAY3, restart=True)["version"] == run_day(shop, DAY1)["version"] == 2


@pytest.mark.slow
def test_rollback_restores_the_alias_and_rewinds_training(start_schedule):
    project = start_schedule("sound")
    keep_one = "train.checkpoint.keep_last=1"
    assert [run_day(project, day, keep_one)["champion"] for day in (DAY4, DAY5, DAY6)] == [2, 3, 4]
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
    command = CliRunner().invoke(app, ["rollback", str(project.path), "--exclude", f"{DAY4}..{DAY4}", "--json"])
    assert json.loads(command.stdout) == {"champion": 2, "replaced": 3, "checkpoint": 2, "excluded": [DAY4]}
    assert commands.promote(project.load())["reason"] == "it has been rolled back"
    assert run_day(project, DAY6, keep_one)["champion"] == 5 and champion_days(project) == [DAY1, DAY2, DAY3, DAY5]

    shutil.rmtree(project.folder / f"store/features/dt={DAY4}")
    for day in (DAY3, DAY4, DAY6):
        project.fit("name=never", end=day)
    assert_same_tensors(read_checkpoint(project), read_checkpoint(project, "never"))


@pytest.mark.slow
def test_rollback_says_what_to_do_about_a_feature_that_the_restored_version_lacks(start_schedule, capsys):
    project = start_schedule("sound")
    added = "features.extra={type: raw, input: price}"
    project.fg(added, rebuild=True)
    project.train(added, end=DAY4, restart=True)
    commands.promote(project.load(added), force=True)
    capsys.readouterr()
    commands.rollback(project.load(added))
    assert "that version 1 was trained with: features.extra." in capsys.readouterr().err
    for overrides in ([], [added, f"features.extra.since={DAY6}"]):  # training continues without a later feature
        commands.rollback(project.load(*overrides), to=1)
        assert "differs" not in capsys.readouterr().err

    project.fg(rebuild=True)
    project.train(end=DAY4)
    printed = capsys.readouterr().err
    assert "Continuing from checkpoint" in printed and "--rewind" not in printed


@pytest.mark.slow
def test_gc_expires_versions_but_keeps_aliased_ones_and_recent_champions(start_schedule):
    project = start_schedule("sound")
    for day in (DAY4, DAY5, DAY6):
        run_day(project, day)
    for _ in range(3):
        commands.export(project.load())
    registry = Registry(project.load())
    rules = ("retention={versions: 1, checkpoints: 1}", "promote.keep_champions=1")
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
