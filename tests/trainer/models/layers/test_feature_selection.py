"""Feature selection: the gates, and what training reports of them."""

import json

import pytest
import torch
from torch.testing import assert_close

from trainer.models.layers.feature_selection import LOG_ODDS_SCALE, FeatureGates


def test_a_gate_opens_with_its_keep_probability_in_training_and_equals_it_in_scoring():
    torch.manual_seed(0)
    gates = FeatureGates(3, 0.6)
    probabilities = torch.tensor([0.1, 0.5, 0.9])
    gates.odds.data = probabilities.logit() / LOG_ODDS_SCALE
    assert_close((gates(20_000) > 0.5).float().mean(0), probabilities, atol=0.01, rtol=0)
    assert_close(gates.eval()(2), probabilities.expand(2, 3))
    assert_close(gates.penalty(), torch.tensor(0.3))


@pytest.mark.slow
def test_training_ranks_the_features_that_matter_first_and_reports_them(tasks_project, capsys):
    tasks_project.configure(model={"type": "dcn_v2", "tasks": ["click"], "selection": {"penalty": 0.05}})
    result = tasks_project.train("tracking.report=true")
    probabilities = result["selection"]
    first, second, third, *_ = probabilities
    assert {first, second} == {"user", "item"}
    assert probabilities[second] > 0.9 > 0.5 > probabilities[third]
    assert f"{probabilities['noise']:.3f}" in capsys.readouterr().err

    (artifacts,) = tasks_project.folder.glob(f"mlartifacts/*/{result['run_id']}/artifacts")
    assert json.loads((artifacts / "selection.json").read_text()) == probabilities
    assert (artifacts / "plots/selection.png").exists()
    result_without_new_rows = tasks_project.train()
    assert list(result_without_new_rows["selection"].items()) == list(probabilities.items())
