"""Feature selection by variational dropout (Chang et al., 2017, "Dropout Feature Ranking")."""

import torch
from torch import Tensor, nn

TEMPERATURE = 0.1
"""The temperature of the relaxed Bernoulli gates. The lower it is, the nearer a gate is to 0 or 1."""
INITIAL_KEEP_PROBABILITY = 0.9
"""At 0.5, features that are useful only in combination would be dropped before the model learns the combination."""
LOG_ODDS_SCALE = 3
"""Multiplies the gates' parameters, so that at Adam's usual rate some 1,000 steps show which features are useful."""


class FeatureGates(nn.Module):
    """Learns each feature's probability of being kept. A penalty lowers the probabilities of unhelpful features."""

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

    def forward(self, row_count: int) -> Tensor:
        """Returns gates [rows, features]: relaxed Bernoulli draws in training, and otherwise the keep probabilities."""
        if not self.training:
            return self.keep_probabilities().expand(row_count, -1)
        noise = torch.rand(row_count, len(self.odds), device=self.odds.device).logit(1e-6)
        return ((self.odds * LOG_ODDS_SCALE + noise) / TEMPERATURE).sigmoid()
