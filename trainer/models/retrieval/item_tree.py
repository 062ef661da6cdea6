"""A binary tree over a catalogue, in which like items lie close together. Each leaf holds a few of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

ROUNDS, ROWS_AT_A_TIME = 8, 1024


def assign_balanced_leaves(vectors: Tensor, depth: int) -> Tensor:
    """Each vector's leaf. Every node's vectors are parted by 2-means, with the halves kept equal."""
    nodes, generator = torch.zeros(len(vectors), dtype=torch.int64), torch.Generator().manual_seed(0)
    for level in range(depth):
        sizes = nodes.bincount(minlength=2**level)
        middles = sizes.cumsum(0) - sizes // 2
        directions = torch.randn(2**level, vectors.shape[1], generator=generator)
        for _ in range(ROUNDS):
            order = (vectors * directions[nodes]).sum(1).argsort(stable=True)
            order, children = order[nodes[order].argsort(stable=True)], 2 * nodes
            children[order] += torch.arange(len(nodes)) >= middles[nodes[order]]
            means = _means(vectors, children, 2 ** (level + 1))
            directions = means[1::2] - means[::2]
        nodes = children
    return nodes


def _means(vectors: Tensor, groups: Tensor, count: int) -> Tensor:
    sums = vectors.new_zeros(count, vectors.shape[1]).index_add_(0, groups, vectors)
    return sums / groups.bincount(minlength=count).clamp(min=1)[:, None]


class ItemTree(nn.Module):
    """The root is node 1, and node n has the children 2n and 2n + 1. Leaves are also numbered from 0."""

    keys: Tensor
    """Of the items that it was built on, in order."""
    leaves: Tensor

    def __init__(self, depth: int, dim: int) -> None:
        super().__init__()
        self.depth, self.nodes = depth, nn.Embedding.from_pretrained(torch.zeros(2 ** (depth + 1), dim), freeze=False)
        for name in ("keys", "leaves"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.int64))
        self.register_load_state_dict_pre_hook(_resized)

    @torch.no_grad()
    def plant(self, keys: Tensor, vectors: Tensor, leaves: Tensor) -> None:
        """Each node begins as the mean of its items."""
        self.keys, self.leaves = keys.to(self.keys.device), leaves.to(self.keys.device)
        for level in range(self.depth + 1):
            self.nodes.weight[2**level : 2 ** (level + 1)] = _means(vectors, leaves >> (self.depth - level), 2**level)

    def leaves_of(self, keys: Tensor, vectors: Tensor) -> Tensor:
        """An item that has come since it was built joins the leaf whose items are nearest on average."""
        held, count = self.keys.cpu(), 2**self.depth
        places = torch.searchsorted(held, keys).clamp(max=len(held) - 1)
        known, leaves = held[places] == keys, self.leaves.cpu()[places]
        filled = leaves[known].unique()
        centres = _means(vectors[known], leaves[known], count)[filled]
        for new in (~known).nonzero()[:, 0].split(ROWS_AT_A_TIME) if len(filled) else ():
            leaves[new] = filled[torch.cdist(vectors[new], centres).argmin(1)]
        return leaves

    def paths(self, keys: Tensor, negatives: int) -> Tensor:
        """[items, levels, 1 + negatives]: the item's ancestor on each level, and then those of random items."""
        drawn = torch.randint(len(self.keys), (len(keys), self.depth, negatives), device=keys.device)
        own = torch.searchsorted(self.keys, keys)[:, None, None].expand(-1, self.depth, 1)
        up = torch.arange(self.depth, device=keys.device)[:, None]
        return (self.leaves[torch.cat([own, drawn], 2)] + 2**self.depth) >> up


def _resized(tree: ItemTree, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """A catalogue's size differs from one checkpoint to the next."""
    for name in (name for name in ("keys", "leaves") if prefix + name in state):
        setattr(tree, name, tree.keys.new_zeros(state[prefix + name].shape))
