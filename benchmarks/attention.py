"""Times HSTU's attention, forward and backward, beside padded PyTorch, and on a GPU beside FlexAttention too.

    python -m benchmarks.attention [--length 1024] [--sequences 32]

On a GPU it needs only torch and Triton, and the length is 4,096 by default. Lengths are log-normal with a median of a
fifth of the longest, as activity is skewed. The mask is causal, with one candidate.
"""

import importlib
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu
from torch.profiler import ProfilerActivity, profile

from benchmarks.common.command_line import new_parser
from benchmarks.common.markdown import table_header, table_row
from trainer.models.attention.masks import AttentionMask

Step = Callable[[], object]


def skewed_lengths(count: int, longest: int) -> Tensor:
    """Returns `count` seeded log-normal sequence lengths. The first is `longest`, and none is longer."""
    lengths = (torch.randn(count, generator=torch.Generator().manual_seed(0)).exp() * longest / 5).long()
    return lengths.clamp(2, longest).index_fill(0, torch.tensor(0), longest)


def forward_and_backward(attend: Callable[..., Tensor], *inputs: Tensor) -> Step:
    """Returns a function that calls `attend` on the inputs and computes their gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output_gradient = torch.randn_like(inputs[0])
    return lambda: torch.autograd.grad(attend(*leaves), leaves, output_gradient)


def attention_steps(lengths: Tensor, heads: int, head_dim: int, device: torch.device) -> dict[str, Step]:
    """Returns a forward and backward pass of each implementation, with recmill's first.

    The baselines get their inputs and masks ready-made, while recmill's builds its mask within the timed step.
    """
    on_gpu, longest, scale = device.type == "cuda", int(lengths.max()), head_dim**-0.5
    qkv = torch.randn(3, int(lengths.sum()), heads, head_dim, device=device, dtype=torch.bfloat16 if on_gpu else None)
    backend = "fused" if on_gpu else "blocked"
    attention = importlib.import_module(f"trainer.models.attention.{backend}").attention

    def jagged(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, AttentionMask(lengths, torch.ones_like(lengths)), scale, longest, None)

    # With one candidate, and zeros for padding, the mask is the causal one.
    causal_mask = qkv.new_ones(longest, longest).tril()
    is_token = torch.arange(longest, device=device) < lengths.to(device)[:, None]
    padded_qkv = qkv.new_zeros(3, *is_token.shape, heads, head_dim)
    padded_qkv[:, is_token] = qkv
    padded_qkv = padded_qkv.transpose(2, 3).contiguous()

    def padded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (silu(q * scale @ k.mT) * causal_mask) @ v / longest

    expected = padded(*padded_qkv).transpose(1, 2)[is_token].float()
    if (jagged(*qkv).float() - expected).abs().max() > 0.03 * expected.abs().max():
        raise SystemExit("The jagged and the padded attention do not agree.")
    steps = {backend: forward_and_backward(jagged, *qkv), "padded": forward_and_backward(padded, *padded_qkv)}
    if on_gpu:
        steps["flex"] = _flex_attention_step(qkv, lengths)
    return steps


def _flex_attention_step(qkv: Tensor, lengths: Tensor) -> Step:
    """FlexAttention always takes a softmax, so this is the nearest equivalent: the same mask on the same tokens."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    sequence_of_token, tokens = torch.repeat_interleave(lengths).to(qkv.device), qkv.shape[1]

    def may_attend(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (sequence_of_token[query] == sequence_of_token[key]) & (key <= query)

    block_mask = torch.compile(create_block_mask)(may_attend, None, None, tokens, tokens, qkv.device)
    attend = torch.compile(flex_attention)
    one_batch = qkv.transpose(1, 2).contiguous()[:, None]
    return forward_and_backward(lambda q, k, v: attend(q, k, v, block_mask=block_mask), *one_batch)


def _seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def peak_bytes(step: Step) -> int:
    """Returns the most memory that torch's allocator holds during a step, beyond the inputs."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    assert trace.profiler
    events = sorted(
        (event.start_ns(), event.nbytes())
        for event in trace.profiler.kineto_results.events()
        if event.name() == "[memory]"
    )
    return int(torch.tensor([size for _, size in events]).cumsum(0).max())


def main() -> None:
    """Prints each implementation's median time and peak memory."""
    on_gpu = torch.cuda.is_available()
    parser = new_parser(__doc__)
    parser.add_argument("--length", type=int, default=4096 if on_gpu else 1024)
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--width", type=int, default=128 if on_gpu else 64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    lengths = skewed_lengths(options.sequences, options.length)
    steps = attention_steps(lengths, options.heads, options.width, torch.device("cuda" if on_gpu else "cpu"))

    _warm_up, *rounds = [{name: _seconds(step) for name, step in steps.items()} for _ in range(options.rounds + 1)]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in steps}
    peaks = {name: peak_bytes(step) for name, step in steps.items()}
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{len(lengths)} sequences of {lengths.float().mean():.0f} tokens on average, on {hardware}.")
    print(table_header("Attention", "ms", "Peak MB", "Time against ours", "Memory against ours"))
    reference = next(iter(steps))
    for name in steps:
        ratios = f"{seconds[name] / seconds[reference]:.1f}", f"{peaks[name] / peaks[reference]:.1f}"
        print(table_row(name, f"{seconds[name] * 1e3:.1f}", f"{peaks[name] / 1e6:.0f}", *ratios))


if __name__ == "__main__":
    main()
