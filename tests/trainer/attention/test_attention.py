"""The three forms against each other, and the reference against the formula, pair by pair."""

import math
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.trainer.attention.cases import MASKS, inputs, with_gradients
from trainer.models.attention import blocked, dense
from trainer.models.attention.masks import AttentionMask

every_mask = pytest.mark.parametrize("options", MASKS.values(), ids=MASKS)


@every_mask
@torch.no_grad()
def test_the_reference_is_the_formula(options):
    q, k, v, mask, scale, longest, bias = arguments = inputs([34, 1, 0, 9], biased=True, kind=torch.float64, **options)
    expected = torch.zeros_like(v)
    for (start, stop), candidates in zip(pairwise(mask.offsets.tolist()), mask.candidates.tolist(), strict=True):
        history = list(range(start, stop - candidates))
        for token in range(start, stop):
            # A candidate is scored as if it were the only one.
            sequence = history if token in history else [*history, token]
            i = sequence.index(token)
            for j, other in enumerate(sequence):
                near = not mask.window or j > i - mask.window or j < max(mask.first, mask.contextual)
                if i < mask.contextual or (j <= i and near):
                    gap = max(abs(int(bias.asked[token] - bias.times[other])), 1)
                    score = (q[token] * k[other]).sum(1, keepdim=True) * scale + bias.by_place[j - i + longest - 1]
                    score += bias.by_time[min(128, math.floor(math.log(gap) / 0.301))]
                    expected[token] += score * score.sigmoid() / longest * v[other]
    torch.testing.assert_close(dense.attention(*arguments), expected)


@every_mask
@settings(max_examples=12)
@given(st.lists(st.integers(0, 40) | st.integers(90, 300), min_size=1, max_size=6), st.integers(0, 99), st.booleans())
def test_blocked_gives_the_references_values_and_gradients(options, lengths, seed, biased):
    arguments = inputs([*lengths, 1], seed, biased=biased, kind=torch.float64, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked, "COLUMNS", 50 + seed)
        ours = with_gradients(blocked.attention, arguments)
    torch.testing.assert_close(ours, with_gradients(dense.attention, arguments))


@pytest.mark.parametrize(
    ("candidates", "options", "most"), [(0, {}, 0.52), (2048, {"contextual": 8}, 0.40), (0, {"window": 64}, 0.05)]
)
def test_blocked_leaves_out_padding_and_masked_tiles(candidates, options, most):
    tiles = blocked.Tiles(AttentionMask(torch.tensor([4096, 5, 7, 30]), torch.tensor([candidates, 0, 1, 2]), **options))
    sizes = [(rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns, _ in tiles.all]
    assert sum(sizes) < most * 4096**2 and max(sizes) <= 128 * 512


@pytest.mark.parametrize(
    ("what", "lines"), [("interpret", len(MASKS) + 2), ("compile_for_sm_90", 6), ("compile_for_sm_86", 3)]
)
def test_triton_without_a_gpu(what, lines, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": str(int(what == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.trainer.attention.without_a_gpu", what]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and len(done.stdout.splitlines()) == lines, done.stderr


@every_mask
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("kind", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_triton_on_a_gpu(options, kind, tolerance):
    from trainer.models.attention import fused
    from trainer.models.attention.masks import RelativeBias

    q, k, v, mask, scale, longest, bias = arguments = inputs([700, 1, 0, 130], widths=(50, 128), biased=True, **options)
    there = (*(own.to("cuda", kind) for own in (q, k, v)), mask, scale, longest)
    ours = with_gradients(fused.attention, (*there, RelativeBias(*(own.cuda() for own in vars(bias).values()))))
    for own, expected in zip(ours, with_gradients(dense.attention, arguments), strict=True):
        assert (own.cpu().float() - expected).abs().max() <= tolerance * expected.abs().max()
