"""The MLP and the Dice activation."""

import torch
from torch import nn

from tests.trainer.models.tiny_models import tiny_model
from trainer.models.layers.mlp import Dice


def test_dice_equals_its_formula():
    dice = Dice(3)
    values = torch.randn(40, 3) * 3 + 1
    dice.slope.data.normal_()
    normalized = (values - values.mean(0)) / (values.var(0, correction=0) + 1e-8).sqrt()
    gate = 1 / (1 + (-normalized).exp())
    torch.testing.assert_close(dice(values), gate * values + (1 - gate) * dice.slope * values)


def test_a_hidden_layer_has_the_models_norm_activation_and_dropout():
    mlp = tiny_model("din", norm="layer", dropout=0.1, hidden=[4]).deep
    assert [type(layer) for layer in mlp][1:] == [nn.LayerNorm, Dice, nn.Dropout, nn.Linear]
