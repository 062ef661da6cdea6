"""The Triton attention against the reference: on a GPU if there is one, and in Triton's interpreter and compiler."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.paths import ROOT
from tests.trainer.models.attention.cases import MASKS, attention_arguments, output_and_gradients
from trainer.models.attention import dense
from trainer.models.attention.masks import RelativeBias


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "lines"), [("interpret", len(MASKS) + 2), ("sm_80", 3), ("sm_86", 3), ("sm_89", 3), ("sm_90", 6)]
)
def test_the_kernels_pass_without_a_gpu(check, lines, tmp_path):
    """The script prints a line for each case that it has compared, or each kernel that it has compiled."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(check == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.trainer.models.attention.without_a_gpu", check]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and len(process.stdout.splitlines()) == lines, process.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mask_options", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_the_kernels_match_the_reference_on_a_gpu(mask_options, dtype, tolerance):
    from trainer.models.attention import fused

    arguments = attention_arguments([700, 1, 0, 130], head_dims=(50, 128), biased=True, **mask_options)
    *qkv, mask, scale, max_length, bias = arguments
    gpu_qkv = [tensor.to("cuda", dtype) for tensor in qkv]
    gpu_bias = RelativeBias(*(tensor.cuda() for tensor in vars(bias).values()))
    results = output_and_gradients(fused.attention, (*gpu_qkv, mask, scale, max_length, gpu_bias))
    for actual, expected in zip(results, output_and_gradients(dense.attention, arguments), strict=True):
        assert (actual.cpu().float() - expected).abs().max() <= tolerance * expected.abs().max()
