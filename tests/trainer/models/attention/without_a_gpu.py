"""A script that interprets or compiles the Triton kernels. Triton fixes which of the two it does when it is loaded."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.trainer.models.attention.cases import MASKS, attention_arguments, output_and_gradients
from trainer.models.attention import dense, fused

SHARED_MEMORY_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448}  # by compute capability
# A variant takes seconds to compile, so they are spread over the GPUs. Those that need the most shared memory, with
# heads of 128, go to the GPUs that have the least.
COMPILED_VARIANTS: dict[int, list[tuple]] = {
    80: [("tf32", 64, {"biased": True})],
    86: [(torch.float32, 128, {})],
    89: [(torch.bfloat16, 128, {})],
    90: [(torch.bfloat16, 128, MASKS["semi_local"]), (torch.float16, 25, {"biased": True})],
}


def interpret():
    for seed, (name, mask_options) in enumerate(MASKS.items()):
        if seed % 2 or name == "semi_local":
            head_dims = (70, 9)
            lengths = [130, 1, 32]
        else:
            head_dims = (6, 10)
            lengths = [1, 0, 150, 64]
        heads = 2 - seed % 2
        compare(name, attention_arguments(lengths, seed, heads, head_dims, biased=seed in (0, 3, 4), **mask_options))
    # A window so wide that whole blocks lie inside it, with blocks both longer and shorter than the steps.
    wide_window = {"candidates": True, "context_length": 2, "window": 75, "global_tokens": 33}
    for block, step in ((32, 16), (16, 32)):
        fused.tilings = lambda *_, block=block, step=step: [fused.Tiling(block, step, 4, 1)]
        compare("wide window", attention_arguments([190], seed=3, heads=1, **wide_window))


def compare(name, arguments):
    actual = output_and_gradients(fused.attention, arguments)
    expected = output_and_gradients(dense.attention, arguments)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4, msg=lambda text: f"{name}: {text}")
    print(name)


class FakeGpuDriver:
    """Tells Triton which GPU to compile for."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class CompileOnlyKernel:
    """Compiles a kernel for a launch's arguments, and refuses it if the GPU would. It does not run the kernel."""

    def __init__(self, kernel, capability):
        self.kernel = kernel
        self.capability = capability

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            binary = self.kernel.warmup(*arguments, grid=grid, **options)
            limit = SHARED_MEMORY_BYTES[self.capability]
            if binary.metadata.shared > limit:
                raise triton.OutOfResources(binary.metadata.shared, limit, "shared memory")
            tensor_core_instruction = "wgmma" if self.capability == 90 else "mma.sync"
            assert binary.asm["cubin"] and tensor_core_instruction in binary.asm["ptx"]
            print(self.kernel.__name__, options["BLOCK"], options["STEP"], binary.metadata.shared)

        return launch


def compile_for(capability):
    """Runs each stage's search for a tiling that fits, as on a real GPU."""
    triton.runtime.driver.set_active(FakeGpuDriver(capability))
    fused.query_block_kernel = CompileOnlyKernel(fused.query_block_kernel, capability)
    fused.key_block_kernel = CompileOnlyKernel(fused.key_block_kernel, capability)
    for dtype, head_dim, options in COMPILED_VARIANTS[capability]:
        torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
        dtype = torch.float32 if dtype == "tf32" else dtype
        arguments = attention_arguments([9, 4], 0, 4, (head_dim, head_dim), dtype=dtype, **options)
        output_and_gradients(fused.attention, arguments)


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        interpret()
    else:
        compile_for(int(sys.argv[1].removeprefix("sm_")))
    assert not {"numba", "pyarrow", "pydantic", "torchrec"} & sys.modules.keys()
