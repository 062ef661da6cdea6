"""SASRec's attention for a GPU, on a CPU, against the formula."""

import torch

from trainer.models.sequential.sasrec import BucketedAttention, PerSequenceAttention


def test_batches_of_like_lengths_give_the_formulas_values_and_gradients():
    torch.manual_seed(0)
    lengths = torch.tensor([70, 1, 33, 32, 5, 300, 64, 128])
    projected = torch.randn(int(lengths.sum()), 3, 2, 5, dtype=torch.float64, requires_grad=True)
    owners, (q, k, v) = torch.repeat_interleave(lengths), projected.unbind(1)
    scores = torch.einsum("ihd,jhd->hij", q, k) / 5**0.5
    weights = scores.masked_fill(~(owners[:, None] == owners).tril(), -torch.inf).softmax(2)
    expected, towards = torch.einsum("hij,jhd->ihd", weights, v), torch.randn_like(v)
    gradient = torch.autograd.grad(expected, projected, towards)

    batched = BucketedAttention(lengths, torch.device("cpu"))
    assert batched.shapes == [(3, 32), (2, 64), (2, 128), (1, 300)]
    for attend in (batched, PerSequenceAttention(lengths)):
        found = attend(projected, 0.0)
        torch.testing.assert_close((found, torch.autograd.grad(found, projected, towards)), (expected, gradient))
