"""Feature selection by variational dropout (Chang et al., 2017, "Dropout Feature Ranking")."""

import torch
from torch import Tensor, nn

TEMPERATURE = 0.1
INITIAL_KEEP_PROBABILITY = 0.9
"""With one half, features that matter only together would be dropped before the model has learnt that they do."""
LOG_ODDS_SCALE = 3
"""The log odds are this many times their parameters, so that at Adam's usual rate some 1,000 steps tell them apart."""


class FeatureGates(nn.Module):
    """Learns each feature's probability of being kept. The loss penalises those, so only useful features stay high."""

    def __init__(self, feature_count: int, penalty_weight: float) -> None:
        super().__init__()
        self.penalty_weight = penalty_weight
        # The log odds, divided by `LOG_ODDS_SCALE`. The attribute's name is a key in stored weights.
        self.odds = nn.Parameter(torch.full((feature_count,), INITIAL_KEEP_PROBABILITY).logit() / LOG_ODDS_SCALE)

    def keep_probabilities(self) -> Tensor:
        """[features]: the probability that each gate is open."""
        return (self.odds * LOG_ODDS_SCALE).sigmoid()

    def penalty(self) -> Tensor:
        """The scalar to add to the loss of each row."""
        return self.penalty_weight * self.keep_probabilities().mean()

    def forward(self, rows: int) -> Tensor:
        """Returns [rows, features]: in training a relaxed Bernoulli draw, near 0 or 1, and else the probabilities."""
        if not self.training:
            return self.keep_probabilities().expand(rows, -1)
        noise = torch.rand(rows, len(self.odds), device=self.odds.device).logit(1e-6)
        return ((self.odds * LOG_ODDS_SCALE + noise) / TEMPERATURE).sigmoid()
