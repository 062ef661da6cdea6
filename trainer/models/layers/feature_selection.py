"""Feature selection by variational dropout (Chang et al., 2017, "Dropout Feature Ranking")."""

import torch
from torch import Tensor, nn

TEMPERATURE = 0.1
FIRST_CHANCE = 0.9
"""From one half, features that matter only together are dropped before the model has found out that they do."""
LOG_ODDS_SCALE = 3
"""The log odds are this many times their parameters, so that at Adam's usual rate some 1,000 steps tell them apart."""


class FeatureGates(nn.Module):
    """Each feature learns its chance of being kept. The loss pays for those chances, so only useful ones stay high."""

    def __init__(self, features: int, penalty: float) -> None:
        super().__init__()
        self.odds, self.price = nn.Parameter(torch.full((features,), FIRST_CHANCE).logit() / LOG_ODDS_SCALE), penalty

    def chances(self) -> Tensor:
        return (self.odds * LOG_ODDS_SCALE).sigmoid()

    def penalty(self) -> Tensor:
        """For one row."""
        return self.price * self.chances().mean()

    def forward(self, rows: int) -> Tensor:
        """[rows, features]: in training nearly 0 or 1, by a relaxed draw that has a gradient; else the chances."""
        if not self.training:
            return self.chances().expand(rows, -1)
        noise = torch.rand(rows, len(self.odds), device=self.odds.device).logit(1e-6)
        return ((self.odds * LOG_ODDS_SCALE + noise) / TEMPERATURE).sigmoid()
