"""The kernels of dense layers against their plain forms, in values and gradients."""

import pytest
import torch
from torch.nn.functional import linear

from trainer.kernels.dispatch import MIN_KERNEL_ROWS
from trainer.kernels.dot_interaction import dot_interaction, plain_dot_interaction
from trainer.kernels.factorization_machine import deepfm_inputs, plain_deepfm_inputs
from trainer.kernels.linear import OneDnnLinear

ROW_COUNT = MIN_KERNEL_ROWS + 7


def assert_kernel_matches(fast, plain, row_shapes, *constants):
    """Calls both with a random batch of each of `row_shapes`, and then the constants. The plain form gets float64."""
    torch.manual_seed(0)
    batches = [torch.randn(ROW_COUNT, *shape) for shape in row_shapes]
    results = []
    for function, dtype in ((fast, torch.float32), (plain, torch.float64)):
        inputs = [batch.to(dtype, copy=True).requires_grad_() for batch in batches]
        outputs = function(*inputs, *constants)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        used_kernel = isinstance(outputs[0].grad_fn, torch.autograd.function.BackwardCFunction)
        assert used_kernel == (function is fast)
        loss = sum((output.flatten() * torch.arange(output.numel()).sin()).sum() for output in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, inputs)])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dense_count", "field_count", "dim"), [(1, 26, 16), (0, 1, 8), (1, 1, 8), (0, 8, 24), (1, 16, 64)]
)
def test_the_dot_interaction_matches_its_plain_form(dense_count, field_count, dim):
    rows, columns = torch.triu_indices(dense_count + field_count, dense_count + field_count, 1)
    pair_indices = rows * (dense_count + field_count) + columns
    assert_kernel_matches(
        dot_interaction, plain_dot_interaction, [(dense_count, dim), (field_count, dim)], pair_indices
    )


@pytest.mark.parametrize(("field_count", "number_count", "dim"), [(26, 13, 16), (1, 0, 4), (3, 1, 44)])
def test_the_factorization_machine_matches_its_plain_form(field_count, number_count, dim):
    assert_kernel_matches(deepfm_inputs, plain_deepfm_inputs, [(field_count, dim + 4), (number_count,)], dim)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
def test_the_onednn_layer_matches_torchs():
    """The weight and the bias are cut from a second random batch, so that their gradients are compared too."""

    def fast(inputs, parameters):
        state = {"weight": parameters[:40, :-1].contiguous(), "bias": parameters[:40, -1].contiguous()}
        return torch.func.functional_call(OneDnnLinear(301, 40), state, inputs)

    def plain(inputs, parameters):
        return linear(inputs, parameters[:40, :-1], parameters[:40, -1])

    assert_kernel_matches(fast, plain, [(301,), (302,)])
