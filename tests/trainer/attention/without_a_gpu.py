"""Runs the Triton kernels in the interpreter, or compiles them. Which it is must be settled before Triton is loaded."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.trainer.attention.cases import MASKS, inputs, with_gradients
from trainer.attention import dense, fused

H100_SHARED_BYTES = 232_448


def interpret():
    for seed, (name, options) in enumerate(MASKS.items()):
        # Wide heads get small blocks, so that these lengths have blocks to skip.
        widths, lengths = [((6, 10), [1, 0, 150, 64]), ((70, 9), [130, 1, 32])][seed % 2 or name == "semi_local"]
        arguments = inputs(lengths, seed, 2 - seed % 2, widths, biased=seed in (0, 3, 4), **options)
        ours, theirs = (with_gradients(each.attention, arguments) for each in (fused, dense))
        torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}")
        print(name)


class H100:
    """A driver that only tells Triton what to compile for."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Compiling:
    """Stands in for a kernel. It takes a launch's own arguments, and stops short of running."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            built = self.kernel.warmup(*arguments, grid=grid, **options)
            assert built.asm["cubin"] and "wgmma" in built.asm["ptx"] and built.metadata.shared <= H100_SHARED_BYTES
            print(self.kernel.__name__)

        return launch


def compile_for_sm_90():
    triton.runtime.driver.set_active(H100())
    fused.by_queries, fused.by_keys = Compiling(fused.by_queries), Compiling(fused.by_keys)
    for kind, heads, width, options in (
        (torch.bfloat16, 4, 128, MASKS["semi_local"]),
        (torch.float16, 1, 25, {"biased": True}),
    ):
        with_gradients(fused.attention, inputs([9, 4], 0, heads, (width, width), kind=kind, **options))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    assert not {"numba", "pyarrow", "pydantic", "torchrec"} & sys.modules.keys()
