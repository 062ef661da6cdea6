"""SASRec's two forms of causal attention against the formula. The GPU's form runs on the CPU here."""

import torch

from trainer.models.sequential.sasrec import BucketedAttention, PerSequenceAttention


def test_both_attentions_give_the_formulas_values_and_gradients():
    torch.manual_seed(0)
    lengths = torch.tensor([70, 1, 33, 32, 5, 300, 64, 128])
    qkv = torch.randn(int(lengths.sum()), 3, 2, 5, dtype=torch.float64, requires_grad=True)
    q, k, v = qkv.unbind(1)
    sequence_ids = torch.repeat_interleave(lengths)
    scores = torch.einsum("ihd,jhd->hij", q, k) / 5**0.5
    weights = scores.masked_fill(~(sequence_ids[:, None] == sequence_ids).tril(), -torch.inf).softmax(2)
    expected = torch.einsum("hij,jhd->ihd", weights, v)
    grad_out = torch.randn_like(v)
    expected_grad = torch.autograd.grad(expected, qkv, grad_out)

    bucketed = BucketedAttention(lengths, torch.device("cpu"))
    assert bucketed.shapes == [(3, 32), (2, 64), (2, 128), (1, 300)]
    for attend in (bucketed, PerSequenceAttention(lengths)):
        out = attend(qkv, 0.0)
        torch.testing.assert_close((out, torch.autograd.grad(out, qkv, grad_out)), (expected, expected_grad))
