"""The reference attention against the formula, one pair of tokens at a time."""

import math
from itertools import pairwise

import pytest
import torch

from tests.trainer.models.attention.cases import MASKS, attention_arguments
from trainer.models.attention import dense


@pytest.mark.parametrize("mask_options", MASKS.values(), ids=MASKS)
@torch.no_grad()
def test_the_reference_equals_the_formula(mask_options):
    arguments = attention_arguments([34, 1, 0, 9], biased=True, dtype=torch.float64, **mask_options)
    q, k, v, mask, scale, max_length, bias = arguments
    expected = torch.zeros_like(v)
    for (start, stop), candidates in zip(pairwise(mask.offsets.tolist()), mask.candidate_counts.tolist(), strict=True):
        history = list(range(start, stop - candidates))
        for query in range(start, stop):
            # A candidate is scored as if it were the only one.
            sequence = history if query in history else [*history, query]
            i = sequence.index(query)
            for j, key in enumerate(sequence):
                in_window = not mask.window or j > i - mask.window or j < max(mask.global_tokens, mask.context_length)
                if i < mask.context_length or (j <= i and in_window):
                    gap = max(abs(int(bias.query_times[query] - bias.key_times[key])), 1)
                    score = (q[query] * k[key]).sum(1, keepdim=True) * scale
                    score += bias.position_bias[j - i + max_length - 1]
                    score += bias.time_bias[min(128, math.floor(math.log(gap) / 0.301))]
                    expected[query] += score * score.sigmoid() / max_length * v[key]
    torch.testing.assert_close(dense.attention(*arguments), expected)
