"""How much each task's loss counts: as configured, or Pareto-efficient (Lin et al., 2019)."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from trainer.config.tasks import Tasks

STATE_KEY = "task weights/products"
MOMENTUM = 0.9
"""Of the running mean of the products. A rare task has no row in many batches, and would seem free to favour."""


def pareto_weights(products: np.ndarray, floors: np.ndarray, total: float) -> np.ndarray:
    """Returns the weights, with this sum and none under its floor, that make the tasks' summed gradient shortest.

    A step along that gradient harms no task, as far as the floors allow. `products` [tasks, tasks] are the dot
    products of the tasks' gradients.
    """
    corners = floors[:, None] + (total - floors.sum()) * np.eye(len(floors))
    values, vectors = np.linalg.eigh(products / products.trace())
    points = (vectors * values.clip(0) ** 0.5).T @ corners / total
    # Non-negative least squares, with a row that asks for a sum of 1, finds the hull's point nearest the origin.
    shares = nnls(np.vstack([points, np.ones(len(floors))]), np.append(np.zeros(len(floors)), 1))[0]
    return corners @ shares / shares.sum()


class TaskWeights:
    """Pareto weights follow the gradients of the embeddings, which all tasks share, over the earlier steps."""

    def __init__(self, tasks: Tasks, pareto: bool, device: torch.device) -> None:
        self.names = [task.name for task in tasks]
        self.configured = np.array([task.weight for task in tasks], float)
        self.floors = np.array([task.min_weight for task in tasks], float)
        self.values = torch.tensor(self.configured, dtype=torch.float32, device=device)
        """[tasks]: the weights for the next step."""
        self.is_adaptive = pareto and len(tasks) > 1
        self.products = torch.zeros((len(tasks), len(tasks)) if self.is_adaptive else (0, 0))
        """The running mean of `gradient_products`."""

    def gradient_products(self, task_losses: Tensor, embeddings: Tensor) -> Tensor:
        """Returns the dot products of the tasks' gradients, [tasks * tasks]. Those of several ranks can be added."""
        gradients = torch.stack(
            [torch.autograd.grad(loss, embeddings, retain_graph=True)[0].flatten() for loss in task_losses]
        )
        return (gradients @ gradients.T).flatten()

    def update(self, products: Tensor) -> None:
        """Takes in a step's `gradient_products`, unless they overflowed, and sets `values`."""
        products = products.cpu().view_as(self.products)
        if products.isfinite().all():
            self.products.lerp_(products, 1 - MOMENTUM)
            self._solve()

    def _solve(self) -> None:
        products, weights = self.products.double().numpy(), self.configured.copy()
        # A task that has had no rows keeps its weight, which would otherwise take all that the others can spare.
        active = np.flatnonzero(products.diagonal() > 1e-6 * products.trace())
        if weights[active].any():
            total = weights[active].sum()
            weights[active] = pareto_weights(products[np.ix_(active, active)], self.floors[active], total)
        self.values.copy_(torch.from_numpy(weights))

    def diagnostics(self) -> dict[str, float]:
        """Returns each `task_weight/<task>`, if the weights adapt."""
        if not self.is_adaptive:
            return {}
        return {f"task_weight/{name}": value for name, value in zip(self.names, self.values.tolist(), strict=True)}

    def state(self) -> dict[str, Tensor]:
        """Returns what a checkpoint must keep."""
        return {STATE_KEY: self.products} if self.is_adaptive else {}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Resumes from `state`. A checkpoint that was trained with fixed weights has none."""
        if self.is_adaptive and STATE_KEY in state:
            self.products.copy_(state[STATE_KEY])
            self._solve()
