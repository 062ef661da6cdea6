"""Builds and searches FAISS indexes over item vectors, by inner product. Importing it needs FAISS."""

from typing import Any

import numpy as np
from torch import Tensor

from features.runtime.errors import RecmillError
from trainer.config.sections.retrieval import IndexSpec
from trainer.serving.retrieval.search import SearchResult

try:
    import faiss
except ImportError:
    raise RecmillError("A retrieval model's index needs FAISS. Install it:\n  pip install faiss-cpu") from None

MIN_VECTORS_PER_LIST = 39
"""FAISS wants this many vectors for each centroid that it learns."""


def build_faiss_index(vectors: np.ndarray, spec: IndexSpec) -> bytes:
    """Returns a serialized index of `vectors` [items, dim]."""
    list_count = max(1, min(spec.lists or int(4 * len(vectors) ** 0.5), len(vectors) // MIN_VECTORS_PER_LIST))
    recipe = {"flat": "Flat", "hnsw": f"HNSW{spec.links},Flat", "ivf": f"IVF{list_count},Flat"}[
        spec.kind_for(len(vectors))
    ]
    index = faiss.index_factory(vectors.shape[1], recipe, faiss.METRIC_INNER_PRODUCT)
    if hasattr(index, "hnsw"):
        index.hnsw.efConstruction = 4 * spec.links
    elif hasattr(index, "cp"):
        index.cp.min_points_per_centroid = 1  # or a tiny catalogue gets a warning on stderr
    index.train(vectors)
    index.add(vectors)
    return bytes(faiss.serialize_index(index))


class FaissIndex:
    """An `ItemIndex` over the bytes that `build_faiss_index` returned."""

    def __init__(self, content: bytes, spec: IndexSpec) -> None:
        self._index: Any = faiss.deserialize_index(np.frombuffer(content, np.uint8))
        self._spec = spec

    def search(self, users: Tensor, count: int) -> SearchResult:
        """Finds `count` items for each of a user's vectors. Where an item repeats, its best score comes first."""
        spec = self._spec
        kind = self._spec.kind_for(self._index.ntotal)
        options: Any = None
        if kind == "hnsw":
            options = faiss.SearchParametersHNSW()
            options.efSearch = max(spec.effort, count)
        elif kind == "ivf":  # probe enough lists to hold `count` items
            options = faiss.SearchParametersIVF()
            options.nprobe = max(spec.probes, 2 * count * self._index.nlist // self._index.ntotal)
        scores, indices = self._index.search(users.flatten(0, 1).cpu().numpy(), count, params=options)
        cutoffs = scores[:, -1].reshape(len(users), -1).max(1)
        scores, indices = scores.reshape(len(users), -1), indices.reshape(len(users), -1)
        order = np.argsort(-scores, axis=1, kind="stable")
        return SearchResult(np.take_along_axis(indices, order, 1), np.take_along_axis(scores, order, 1), cutoffs)
