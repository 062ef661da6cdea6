"""`recmill eval`, and metrics by group and by slice."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from features.runtime.errors import RecmillError
from tests.support.commands import recmill_in_process
from tests.support.project import DAY1, DAY2, DAY3, DAY4
from tests.support.simulated.shop import DAY_ROWS


@pytest.mark.slow
def test_eval_scores_any_version_or_checkpoint_on_any_days(shop, capsys):
    first = shop.train(end=DAY2)
    second = shop.train()
    for choice in ({}, {"checkpoint": "latest"}):
        result = shop.evaluate(**choice)
        assert (result["days"], result["metrics"]) == ([DAY4], pytest.approx(second["metrics"], abs=1e-5))
    for choice in ({"model": "models:/test/1"}, {"checkpoint": "1"}):
        assert shop.evaluate(**choice, day=DAY2)["metrics"] == pytest.approx(first["metrics"], abs=1e-5)
    assert shop.evaluate("features.user.zch.size=999", checkpoint="1")["eval_rows"] == 3 * DAY_ROWS
    assert shop.evaluate(start=DAY3)["trained_days"] == [DAY3]
    assert f"has trained on rows of {DAY3}" in capsys.readouterr().err
    shop.fg("features.price.default=1", day=DAY4, rebuild=True)
    with pytest.raises(RecmillError, match="not built with the model's features.price"):
        shop.evaluate()


def test_two_users_that_share_an_embedding_row_are_separate_gauc_groups(project):
    rng = np.random.default_rng(0)
    for day in (DAY1, DAY2):
        user = np.arange(200) % 2
        x = rng.random(200)
        project.write_events(
            day,
            user=user,
            x=x,
            tab=rng.choice(["home", "shop", "new"], 200),
            clicked=rng.random(200) < x / 2 + user / 2,
        )
    features = {"hashed": {"type": "id", "input": "user", "hash_bucket_size": 1}, "x": {"type": "raw"}}
    features["tab"] = {"type": "id", "vocab_list": ["home", "shop"]}
    project.configure(
        source={"path": "events/{dt}", "keep": "user"}, features=features, metrics={"group_by": "user", "slices": "tab"}
    ).fg()
    result = project.train()
    scored = project.holdout_scores(result).to_pandas()
    by_user = [roc_auc_score(scored["click"][user::2], scored["score"][user::2]) for user in (0, 1)]
    assert result["metrics"]["auc"] != result["metrics"]["gauc"] == pytest.approx(np.mean(by_user))
    assert list(result["slices"]["tab"]) == ["(unknown)", "home", "shop"]
    assert project.train()["slices"] == result["slices"]
    with pytest.raises(RecmillError, match="feature hashed does not give an exact id"):
        project.train("metrics.group_by=hashed")


def test_eval_prints_its_figures(shop):
    auc = shop.train()["metrics"]["auc"]
    done = recmill_in_process("eval", shop.path, "--version", "1", "--set", "metrics={group_by: user, slices: click}")
    assert f"1,503 rows auc {auc:.4f}" in " ".join(done.stdout.replace("─", "").split()), done.stderr
    assert "gauc" in done.stdout
