"""How much each task's loss counts: as given, or Pareto-efficient (Lin et al., 2019)."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from trainer.config.tasks import Tasks

KEY = "task weights/products"
MEMORY = 0.9
"""A rare task has no row in many a batch, and would then look as if it cost nothing to favour."""


def pareto_weights(products: np.ndarray, floors: np.ndarray, total: float) -> np.ndarray:
    """The weights, of this total and none under its floor, that make the sum of the tasks' gradients shortest.

    No task loses by a step that way, as far as the floors allow. `products` are the gradients' dot products.
    """
    corners = floors[:, None] + (total - floors.sum()) * np.eye(len(floors))
    values, vectors = np.linalg.eigh(products / products.trace())
    points = (vectors * values.clip(0) ** 0.5).T @ corners / total
    # Non-negative least squares, with a row that asks for a sum of 1, finds the hull's point nearest the origin.
    shares = nnls(np.vstack([points, np.ones(len(floors))]), np.append(np.zeros(len(floors)), 1))[0]
    return corners @ shares / shares.sum()


class TaskWeights:
    """Pareto's go by the gradients of the embeddings, which all tasks share. A step uses those of earlier steps."""

    def __init__(self, tasks: Tasks, pareto: bool, device: torch.device) -> None:
        self.given, self.floors = (
            np.array([getattr(t, key) for t in tasks], float) for key in ("weight", "min_weight")
        )
        self.names, self.values = list(tasks.outputs), torch.tensor(self.given, dtype=torch.float32, device=device)
        self.products = torch.zeros((len(tasks) * (pareto and len(tasks) > 1),) * 2)

    def products_of(self, losses: Tensor, embeddings: Tensor) -> Tensor:
        """Sums over the rows, so those of several ranks add up."""
        gradients = torch.stack(
            [torch.autograd.grad(own, embeddings, retain_graph=True)[0].flatten() for own in losses]
        )
        return (gradients @ gradients.T).flatten()

    def update(self, products: Tensor) -> None:
        if (products := products.cpu().view_as(self.products)).isfinite().all():
            self.products.lerp_(products, 1 - MEMORY)
            self._solve()

    def _solve(self) -> None:
        products, weights = self.products.double().numpy(), self.given.copy()
        # A task that has had no rows keeps its weight, which would otherwise take all that the others can spare.
        if (live := np.flatnonzero(products.diagonal() > 1e-6 * products.trace())).size and weights[live].any():
            weights[live] = pareto_weights(products[np.ix_(live, live)], self.floors[live], weights[live].sum())
        self.values.copy_(torch.from_numpy(weights))

    def figures(self) -> dict[str, float]:
        named = zip(self.names, self.values.tolist(), strict=True) if len(self.products) else ()
        return {f"task_weight/{name}": value for name, value in named}

    def state(self) -> dict[str, Tensor]:
        return {KEY: self.products} if len(self.products) else {}

    def load(self, state: Mapping[str, Tensor]) -> None:
        if KEY in state and len(self.products):
            self.products.copy_(state[KEY])
            self._solve()
