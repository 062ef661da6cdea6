"""Runs the Triton kernels in the interpreter, or compiles them. Which it is must be settled before Triton is loaded."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.trainer.attention.cases import MASKS, inputs, with_gradients
from trainer.models.attention import dense, fused

SHARED_BYTES = {86: 101_376, 90: 232_448}


def interpret():
    for seed, (name, options) in enumerate(MASKS.items()):
        widths, lengths = [((6, 10), [1, 0, 150, 64]), ((70, 9), [130, 1, 32])][seed % 2 or name == "semi_local"]
        compare(name, inputs(lengths, seed, 2 - seed % 2, widths, biased=seed in (0, 3, 4), **options))
    # A window so wide that whole blocks lie inside it, with blocks both longer and shorter than the steps.
    for block, step in ((32, 16), (16, 32)):
        fused.tilings = lambda *_, block=block, step=step: [fused.Tiling(block, step, 4, 1)]
        compare("wide window", inputs([190], 3, 1, candidates=True, contextual=2, window=75, first=33))


def compare(name, arguments):
    ours, theirs = (with_gradients(each.attention, arguments) for each in (fused, dense))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4, msg=lambda text: f"{name}: {text}")
    print(name)


class Driver:
    """It only tells Triton what to compile for."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Compiling:
    """Stands in for a kernel. It takes a launch's own arguments, refuses what the GPU would, and does not run."""

    def __init__(self, kernel, capability):
        self.kernel, self.capability = kernel, capability

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            built = self.kernel.warmup(*arguments, grid=grid, **options)
            if built.metadata.shared > SHARED_BYTES[self.capability]:
                raise triton.OutOfResources(built.metadata.shared, SHARED_BYTES[self.capability], "shared memory")
            assert built.asm["cubin"] and ("wgmma" if self.capability == 90 else "mma.sync") in built.asm["ptx"]
            print(self.kernel.__name__)

        return launch


def compile_for(capability, *variants):
    triton.runtime.driver.set_active(Driver(capability))
    fused.by_queries, fused.by_keys = (Compiling(kernel, capability) for kernel in (fused.by_queries, fused.by_keys))
    for kind, heads, width, options in variants:
        with_gradients(fused.attention, inputs([9, 4], 0, heads, (width, width), kind=kind, **options))


def compile_for_sm_90():
    compile_for(90, (torch.bfloat16, 4, 128, MASKS["semi_local"]), (torch.float16, 1, 25, {"biased": True}))


def compile_for_sm_86():
    """It has the least shared memory, as sm_89 does."""
    compile_for(86, (torch.float32, 4, 128, {}))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    assert not {"numba", "pyarrow", "pydantic", "torchrec"} & sys.modules.keys()
