"""Each sequence encoder against its formula, written for one row without padding."""

import pytest
import torch

from trainer.config.sections.model import Encoder
from trainer.models.layers.sequence_encoders import ENCODERS

LENGTH, WIDTH = 5, 4


def softmax_sum(scores, steps):
    """Returns the sum of the steps' vectors, weighted by the softmax of their scores."""
    weights = [score.exp() for score in scores]
    return sum(weight * step for weight, step in zip(weights, steps, strict=True)) / sum(weights)


def din(encoder, steps, query):
    if not len(steps):
        return [torch.zeros(WIDTH)]
    scores = [encoder.unit(torch.cat([step, query, step * query])[None])[0] for step in steps]
    return [softmax_sum(scores, steps) if encoder.spec.softmax else sum(map(torch.mul, scores, steps))]


def din_with_windows_of_one_and_two(encoder, steps, query):
    return din(encoder, steps[:1], query) + din(encoder, steps[1:3], query) + din(encoder, steps[3:], query)


def self_attention(encoder, steps, _):
    queries, keys, values = encoder.inward(encoder.norm(steps + encoder.positions[: len(steps)])).split(WIDTH, 1)
    heads = slice(2), slice(2, 4)
    attended = [
        torch.cat([softmax_sum(keys[:, head] @ query[head] / 2**0.5, values[:, head]) for head in heads])
        for query in queries
    ]
    return [(steps + encoder.outward(torch.stack(attended))).mean(0)]


@pytest.mark.parametrize(
    ("spec", "formula"),
    [
        ({"type": "pooling"}, lambda _, steps, query: [steps.mean(0)]),
        ({"type": "pooling", "combiner": "sum"}, lambda _, steps, query: [steps.sum(0)]),
        ({"type": "pooling", "combiner": "max"}, lambda _, steps, query: [steps.amax(0)]),
        ({"type": "dot"}, lambda _, steps, query: [softmax_sum(steps @ query, steps)]),
        ({"type": "din"}, din),
        ({"type": "din", "softmax": True}, din),
        ({"type": "multi_window_din", "windows": [1, 2], "softmax": True}, din_with_windows_of_one_and_two),
        ({"type": "self_attention"}, self_attention),
    ],
)
def test_an_encoder_equals_its_formula_whatever_lies_in_the_padding(spec, formula):
    torch.manual_seed(0)
    encoder = ENCODERS[spec["type"]](Encoder.parse(spec), LENGTH, WIDTH)
    row_count = LENGTH + 1
    steps = torch.randn(row_count, LENGTH, WIDTH, requires_grad=True)
    query = torch.randn(row_count, WIDTH)
    mask = torch.arange(LENGTH) < torch.arange(row_count)[:, None]  # row n has n steps

    encoded = encoder(steps, mask, query)
    assert encoded.shape == (row_count, encoder.vector_count, WIDTH) and not encoded[0].any()
    for row in range(1, row_count):
        torch.testing.assert_close(encoded[row], torch.stack(formula(encoder, steps[row, :row], query[row])))
    encoded.sum().backward()
    assert steps.grad.isfinite().all() and not steps.grad[~mask].any()
