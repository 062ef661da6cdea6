"""HSTU's attention, forward and backward, against padded PyTorch, and on a GPU against FlexAttention too.

    python -m benchmarks.attention [--length 1024] [--sequences 32]

On a GPU it needs only torch and Triton, and the length is 4,096 by default. Lengths are log-normal with a median of a
fifth of the longest, as activity is skewed. The mask is causal, with one candidate.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu
from torch.profiler import ProfilerActivity, profile

from trainer.models.attention.masks import AttentionMask

Step = Callable[[], object]


def skewed_lengths(count: int, longest: int) -> Tensor:
    lengths = (torch.randn(count, generator=torch.Generator().manual_seed(0)).exp() * longest / 5).long()
    return lengths.clamp(2, longest).index_fill(0, torch.tensor(0), longest)


def both_ways(attend: Callable[..., Tensor], *inputs: Tensor) -> Step:
    leaves, towards = [own.detach().requires_grad_() for own in inputs], torch.randn_like(inputs[0])
    return lambda: torch.autograd.grad(attend(*leaves), leaves, towards)


def contenders(lengths: Tensor, heads: int, width: int, device: torch.device) -> dict[str, Step]:
    """The others get their inputs and masks ready-made, and ours works out its own."""
    on_gpu, longest, scale = device.type == "cuda", int(lengths.max()), width**-0.5
    tokens = torch.randn(3, int(lengths.sum()), heads, width, device=device, dtype=torch.bfloat16 if on_gpu else None)
    ours = importlib.import_module(f"trainer.models.attention.{'fused' if on_gpu else 'blocked'}").attention

    def jagged(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ours(q, k, v, AttentionMask(lengths, torch.ones_like(lengths)), scale, longest, None)

    # With one candidate, and zeros for padding, the mask is the causal one.
    real = torch.arange(longest, device=device) < lengths.to(device)[:, None]
    wide, causal = tokens.new_zeros(3, *real.shape, heads, width), tokens.new_ones(longest, longest).tril()
    wide[:, real] = tokens
    wide = wide.transpose(2, 3).contiguous()

    def padded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (silu(q * scale @ k.mT) * causal) @ v / longest

    expected = padded(*wide).transpose(1, 2)[real].float()
    if (jagged(*tokens).float() - expected).abs().max() > 0.03 * expected.abs().max():
        raise SystemExit("The two do not agree.")
    found = {"fused" if on_gpu else "blocked": both_ways(jagged, *tokens), "padded": both_ways(padded, *wide)}
    return found | ({"flex": flex(tokens, lengths)} if on_gpu else {})


def flex(tokens: Tensor, lengths: Tensor) -> Step:
    """It always takes a softmax, so its nearest equivalent is that, with the same mask on the same jagged tokens."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    owners, count = torch.repeat_interleave(lengths).to(tokens.device), tokens.shape[1]
    blocks = torch.compile(create_block_mask)(
        lambda _, __, i, j: (owners[i] == owners[j]) & (j <= i), None, None, count, count, tokens.device
    )
    attend = torch.compile(flex_attention)
    return both_ways(lambda q, k, v: attend(q, k, v, block_mask=blocks), *tokens.transpose(1, 2).contiguous()[:, None])


def seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def peak_bytes(step: Step) -> int:
    """Of torch's allocator, beyond the inputs."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as traced:
        step()
    assert traced.profiler
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in traced.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    return int(torch.tensor([size for _, size in events]).cumsum(0).max())


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=4096 if on_gpu else 1024)
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--width", type=int, default=128 if on_gpu else 64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    lengths = skewed_lengths(options.sequences, options.length)
    steps = contenders(lengths, options.heads, options.width, torch.device("cuda" if on_gpu else "cpu"))

    rounds = [{name: seconds(step) for name, step in steps.items()} for _ in range(options.rounds + 1)][1:]
    figures = {name: (statistics.median(own[name] for own in rounds), peak_bytes(step)) for name, step in steps.items()}
    where = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{len(lengths)} sequences of {lengths.float().mean():.0f} tokens on average, on {where}.")
    print("| Attention | ms | Peak MB | Time against ours | Memory against ours |\n" + "| --- " * 5 + "|")
    ours = next(iter(figures.values()))
    for name, (taken, size) in figures.items():
        print(f"| {name} | {taken * 1e3:.1f} | {size / 1e6:.0f} | {taken / ours[0]:.1f} | {size / ours[1]:.1f} |")


if __name__ == "__main__":
    main()
