"""HSTU's attention on the device: against the CPU's reference in float64, and beside PyTorch's softmax attention."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.attention import both_ways, skewed_lengths
from benchmarks.gpu.findings import Finding, compared, guarded
from benchmarks.gpu.measuring import median_seconds, relative_error
from trainer.models.attention import dense
from trainer.models.attention.dispatch import attention
from trainer.models.attention.masks import TIME_BUCKETS, AttentionMask, RelativeBias

VARIANTS = [(torch.bfloat16, 128, False, 1e-2), (torch.float16, 64, False, 2e-3), (torch.float32, 50, True, 1e-5)]
"""The type, a head's width, whether there is a relative bias, and the tolerance."""
HEADS, WIDTH = 4, 128


def agreement(device: torch.device) -> Iterator[Finding]:
    lengths = torch.tensor([900, 9, 130, 512] if device.type == "cuda" else [200, 9, 70])
    masks = {
        "causal": AttentionMask(lengths, torch.zeros_like(lengths)),
        "context and candidates": AttentionMask(lengths, lengths // 4, context_length=3),
        "semi-local": AttentionMask(lengths, lengths // 8, context_length=2, window=300, global_tokens=140),
    }
    for dtype, width, biased, tolerance in VARIANTS:
        for kind, mask in masks.items():
            name = f"{str(dtype).removeprefix('torch.')}, heads of {width}, {'bias' if biased else 'no bias'}, {kind}"
            found = _with_gradients(attention, mask, width, biased, dtype, device, dtype)
            expected = _with_gradients(dense.attention, mask, width, biased, dtype, torch.device("cpu"), torch.float64)
            yield compared(name, {what: relative_error(found[what], expected[what]) for what in expected}, tolerance)


def _with_gradients(
    attend: Callable[..., Tensor],
    mask: AttentionMask,
    width: int,
    biased: bool,
    rounded_to: torch.dtype,
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """On seeded inputs. Q, K and V are slices of one projection, as a layer's are."""
    torch.manual_seed(0)
    tokens, longest = int(mask.lengths.sum()), int(mask.lengths.max()) + 1

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape).to(rounded_to).to(device, dtype).requires_grad_()

    q, k, v, of_out = drawn(tokens, 4, 2, width).unbind(1)
    inputs, bias = {"dQ": q, "dK": k, "dV": v}, None
    if biased:
        times = (torch.rand(tokens) * 16).exp().long().cumsum(0).to(device)
        bias = RelativeBias(drawn(2 * longest - 1), drawn(TIME_BUCKETS), times, times + 5)
        inputs |= {"dPlace": bias.position_bias, "dTime": bias.time_bias}
    out = attend(q, k, v, mask, width**-0.5, longest, bias)
    return {"output": out} | dict(zip(inputs, torch.autograd.grad(out, list(inputs.values()), of_out), strict=True))


def speed(device: torch.device) -> Iterator[Finding]:
    on_gpu = device.type == "cuda"
    dtype, calls = (torch.bfloat16, 10) if on_gpu else (torch.float32, 1)
    size, count, longest = (8192, 32, 4096) if on_gpu else (256, 2, 128)
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    peak = 2 * size**3 / median_seconds(lambda: left @ right, device, calls)
    yield Finding("measured", f"Peak: a product of two {size:,} x {size:,} matrices", f"{peak / 1e12:.3g} TFLOP/s")

    def timed(name: str, attend: Callable[..., Tensor], inputs: Tensor, lengths: Tensor) -> Iterator[Finding]:
        """As is usual, masked pairs do not count, and a backward pass counts as 2.5 forward ones."""
        forward, figures = 2 * int((lengths * (lengths + 1)).sum()) * HEADS * WIDTH, []
        for label, work, operations in (
            ("forward", partial(attend, *inputs), forward),
            ("forward and backward", both_ways(attend, *inputs), 3.5 * forward),
        ):
            rate = operations / (seconds := median_seconds(work, device, calls))
            figures.append(f"{label} {seconds * 1e3:.2f} ms, {rate / 1e12:.3g} TFLOP/s, {rate / peak:.0%} of peak")
        yield Finding("measured", name, "; ".join(figures))

    equal, described = torch.full((count,), longest), f"{count} sequences of {longest:,}"
    skewed = skewed_lengths(4 * count, longest)
    for name, lengths in {
        described: equal,
        f"{len(skewed)} of {skewed.float().mean():,.0f} on average": skewed,
    }.items():
        mask = AttentionMask(lengths, torch.ones_like(lengths))
        hstu = partial(attention, mask=mask, scale=WIDTH**-0.5, max_length=longest, bias=None)
        tokens = torch.randn(3, int(lengths.sum()), HEADS, WIDTH, device=device, dtype=dtype)
        yield from timed(f"HSTU, {name}", hstu, tokens, lengths)

    padded = torch.randn(3, count, HEADS, longest, WIDTH, device=device, dtype=dtype)
    backends = {"flash attention": SDPBackend.FLASH_ATTENTION}
    if on_gpu and torch.backends.cudnn.is_available():
        backends["cuDNN attention"] = SDPBackend.CUDNN_ATTENTION
    for name, backend in backends.items():
        with sdpa_kernel(backend):
            softmax = partial(scaled_dot_product_attention, is_causal=True)
            yield from guarded(name, timed(f"PyTorch's {name}, {described}", softmax, padded, equal))


def unit_tests(device: torch.device) -> Iterator[Finding]:
    """Those that the test suite skips without a GPU. Its conftest.py would import Spark's and MLflow's helpers."""
    file = "tests/trainer/models/attention/test_fused.py"
    if device.type != "cuda":
        yield Finding("skipped", file, "needs a GPU")
        return
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--tb=short", file, "-k", "on_a_gpu"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if done.returncode:
        yield Finding("failed", file, (done.stdout + done.stderr)[-3000:])
    else:
        yield Finding("passed", file, done.stdout.splitlines()[-1])
