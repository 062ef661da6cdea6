"""The CPU's tiled attention against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.trainer.models.attention.cases import MASKS, attention_arguments, output_and_gradients
from trainer.models.attention import blocked, dense
from trainer.models.attention.masks import AttentionMask


@pytest.mark.parametrize("mask_options", MASKS.values(), ids=MASKS)
@settings(max_examples=12)
@given(st.lists(st.integers(0, 40) | st.integers(90, 300), min_size=1, max_size=6), st.integers(0, 99), st.booleans())
def test_tiles_give_the_references_values_and_gradients(mask_options, lengths, seed, biased):
    arguments = attention_arguments([*lengths, 1], seed, biased=biased, dtype=torch.float64, **mask_options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked, "TILE_COLUMNS", 50 + seed)
        actual = output_and_gradients(blocked.attention, arguments)
    torch.testing.assert_close(actual, output_and_gradients(dense.attention, arguments))


@pytest.mark.parametrize(
    ("candidates", "mask_options", "max_share"),
    [(0, {}, 0.52), (2048, {"context_length": 8}, 0.40), (0, {"window": 64}, 0.05)],
)
def test_padding_and_masked_tiles_are_skipped(candidates, mask_options, max_share):
    mask = AttentionMask(torch.tensor([4096, 5, 7, 30]), torch.tensor([candidates, 0, 1, 2]), **mask_options)
    tiles = blocked.TilePlan(mask).tiles
    areas = [(rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns, _ in tiles]
    assert sum(areas) < max_share * 4096**2 and max(areas) <= 128 * 512
