import pytest

from features.runtime.errors import RecmillError
from recmill.api import commands
from tests.support.project import DAY3
from trainer.tracking.registry import Registry


def test_the_champion_moves_only_to_a_model_that_matches_it_on_the_same_rows(shop):
    def promote(*overrides, force=False):
        verdict = commands.promote(shop.load(*overrides), force)
        assert Registry(shop.load()).champion().number == verdict["champion"]
        return verdict

    with pytest.raises(RecmillError, match="no versions yet"):
        promote()
    first = shop.train(end=DAY3)
    with pytest.raises(RecmillError, match="no champion yet. Run recmill promote"):
        Registry(shop.load()).alias_uri()
    assert promote()["auc"] == pytest.approx(first["metrics"]["auc"], abs=1e-5)

    second, verdict = shop.train(), promote()
    assert (verdict["promoted"], verdict["champion"]) == (True, 2)
    assert verdict["champion_auc"] < min(verdict["auc"], first["metrics"]["auc"])  # a day staler than it was
    assert not promote()["promoted"]

    shop.train("train.sparse_optimizer.lr=1e-9", "train.holdout=2d", restart=True)
    verdict = promote("promote.min_auc=0")
    assert (verdict["promoted"], verdict["champion"]) == (False, 2)
    assert verdict["champion_auc"] == pytest.approx(second["metrics"]["auc"], abs=1e-5)  # not on the day it trained on
    assert promote(force=True)["champion"] == 3

    changed = "features.tags.hash_bucket_size=8"
    shop.fg(changed, rebuild=True), shop.train(changed, restart=True)
    assert "no longer has the champion's features.tags" in promote(changed)["reason"]
