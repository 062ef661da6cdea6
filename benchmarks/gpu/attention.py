"""Checks HSTU's attention on the device against a float64 reference, and times it beside PyTorch's attention.

make gpu-check ARGS="attention attention-speed tests"
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.attention import forward_and_backward, skewed_lengths
from benchmarks.gpu.measuring import median_seconds, relative_error
from benchmarks.gpu.results import CheckResult, catching_errors, check_errors
from trainer.models.attention import dense
from trainer.models.attention.dispatch import attention
from trainer.models.attention.masks import TIME_BUCKETS, AttentionMask, RelativeBias


class AttentionVariant(NamedTuple):
    """A kind of input that is checked, and the relative error that it may have."""

    dtype: torch.dtype
    head_dim: int
    has_bias: bool
    tolerance: float


VARIANTS = [
    AttentionVariant(torch.bfloat16, head_dim=128, has_bias=False, tolerance=1e-2),
    AttentionVariant(torch.float16, head_dim=64, has_bias=False, tolerance=2e-3),
    AttentionVariant(torch.float32, head_dim=50, has_bias=True, tolerance=1e-5),
]
TIMED_HEADS, TIMED_HEAD_DIM = 4, 128


def agreement(device: torch.device) -> Iterator[CheckResult]:
    """Compares the output and the gradients with the dense reference's on the CPU, for each variant and mask."""
    lengths = torch.tensor([900, 9, 130, 512] if device.type == "cuda" else [200, 9, 70])
    masks = {
        "causal": AttentionMask(lengths, torch.zeros_like(lengths)),
        "context and candidates": AttentionMask(lengths, lengths // 4, context_length=3),
        "semi-local": AttentionMask(lengths, lengths // 8, context_length=2, window=300, global_tokens=140),
    }
    for variant in VARIANTS:
        dtype_name, bias = str(variant.dtype).removeprefix("torch."), "bias" if variant.has_bias else "no bias"
        for mask_name, mask in masks.items():
            actual = _output_and_gradients(attention, mask, variant, device, variant.dtype)
            expected = _output_and_gradients(dense.attention, mask, variant, torch.device("cpu"), torch.float64)
            errors = {name: relative_error(actual[name], expected[name]) for name in expected}
            title = f"{dtype_name}, heads of {variant.head_dim}, {bias}, {mask_name}"
            yield check_errors(title, errors, variant.tolerance)


def _output_and_gradients(
    attend: Callable[..., Tensor],
    mask: AttentionMask,
    variant: AttentionVariant,
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """Computes in `dtype`, on seeded inputs that are rounded to the variant's type, so both sides get equal ones."""
    torch.manual_seed(0)
    tokens, max_length = int(mask.lengths.sum()), int(mask.lengths.max()) + 1

    def random_input(*shape: int) -> Tensor:
        return torch.randn(shape).to(variant.dtype).to(device, dtype).requires_grad_()

    # Q, K and V are slices of one projection, as a layer's are.
    q, k, v, output_gradient = random_input(tokens, 4, 2, variant.head_dim).unbind(1)
    inputs, bias = {"dQ": q, "dK": k, "dV": v}, None
    if variant.has_bias:
        times = (torch.rand(tokens) * 16).exp().long().cumsum(0).to(device)
        bias = RelativeBias(random_input(2 * max_length - 1), random_input(TIME_BUCKETS), times, times + 5)
        inputs |= {"dPosition": bias.position_bias, "dTime": bias.time_bias}
    output = attend(q, k, v, mask, variant.head_dim**-0.5, max_length, bias)
    gradients = torch.autograd.grad(output, list(inputs.values()), output_gradient)
    return {"output": output} | dict(zip(inputs, gradients, strict=True))


def speed(device: torch.device) -> Iterator[CheckResult]:
    """Times HSTU's attention and PyTorch's softmax attention, in FLOP/s and as shares of a matrix product's."""
    on_gpu = device.type == "cuda"
    dtype, calls = (torch.bfloat16, 10) if on_gpu else (torch.float32, 1)
    matrix_size, sequences, longest = (8192, 32, 4096) if on_gpu else (256, 2, 128)
    left, right = torch.randn(2, matrix_size, matrix_size, device=device, dtype=dtype)
    peak_rate = 2 * matrix_size**3 / median_seconds(lambda: left @ right, device, calls)
    yield CheckResult(
        "measured",
        f"Peak: a product of two {matrix_size:,} x {matrix_size:,} matrices",
        f"{peak_rate / 1e12:.3g} TFLOP/s",
    )

    def timed(name: str, attend: Callable[..., Tensor], inputs: Tensor, lengths: Tensor) -> Iterator[CheckResult]:
        """As is usual, masked pairs do not count, and a backward pass counts as 2.5 forward ones."""
        forward_flops, figures = 2 * int((lengths * (lengths + 1)).sum()) * TIMED_HEADS * TIMED_HEAD_DIM, []
        for label, work, flops in (
            ("forward", partial(attend, *inputs), forward_flops),
            ("forward and backward", forward_and_backward(attend, *inputs), 3.5 * forward_flops),
        ):
            seconds = median_seconds(work, device, calls)
            rate = flops / seconds
            figures.append(f"{label} {seconds * 1e3:.2f} ms, {rate / 1e12:.3g} TFLOP/s, {rate / peak_rate:.0%} of peak")
        yield CheckResult("measured", name, "; ".join(figures))

    equal, skewed = torch.full((sequences,), longest), skewed_lengths(4 * sequences, longest)
    equal_name = f"{sequences} sequences of {longest:,}"
    skewed_name = f"{len(skewed)} of {skewed.float().mean():,.0f} on average"
    for name, lengths in ((equal_name, equal), (skewed_name, skewed)):
        mask = AttentionMask(lengths, torch.ones_like(lengths))
        hstu = partial(attention, mask=mask, scale=TIMED_HEAD_DIM**-0.5, max_length=longest, bias=None)
        tokens = torch.randn(3, int(lengths.sum()), TIMED_HEADS, TIMED_HEAD_DIM, device=device, dtype=dtype)
        yield from timed(f"HSTU, {name}", hstu, tokens, lengths)

    padded = torch.randn(3, sequences, TIMED_HEADS, longest, TIMED_HEAD_DIM, device=device, dtype=dtype)
    backends = {"flash attention": SDPBackend.FLASH_ATTENTION}
    if on_gpu and torch.backends.cudnn.is_available():
        backends["cuDNN attention"] = SDPBackend.CUDNN_ATTENTION
    for name, backend in backends.items():
        with sdpa_kernel(backend):
            softmax = partial(scaled_dot_product_attention, is_causal=True)
            yield from catching_errors(name, timed(f"PyTorch's {name}, {equal_name}", softmax, padded, equal))


def unit_tests(device: torch.device) -> Iterator[CheckResult]:
    """Runs the tests that the suite skips without a GPU, and not its conftest.py, which needs Spark and MLflow."""
    file = "tests/trainer/models/attention/test_fused.py"
    if device.type != "cuda":
        yield CheckResult("skipped", file, "needs a GPU")
        return
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--tb=short", file, "-k", "on_a_gpu"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if process.returncode:
        yield CheckResult("failed", file, (process.stdout + process.stderr)[-3000:])
    else:
        yield CheckResult("passed", file, process.stdout.splitlines()[-1])
