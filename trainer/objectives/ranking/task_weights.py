"""How much each task's loss counts: as configured, or Pareto-efficient (Lin et al., 2019)."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from trainer.config.tasks import Tasks

STATE_KEY = "task weights/products"
MOMENTUM = 0.9
"""Smooths the gradients' dot products. Many batches have no row of a rare task, which would then get all the weight."""


def pareto_weights(gradient_gram: np.ndarray, min_weights: np.ndarray, total: float) -> np.ndarray:
    """Returns the weights that minimise the norm of the tasks' summed gradient, sum to `total` and respect the minima.

    A step along that gradient harms no task, as far as the minima allow. `gradient_gram` [tasks, tasks] holds the dot
    products of the tasks' gradients.
    """
    corners = min_weights[:, None] + (total - min_weights.sum()) * np.eye(len(min_weights))
    eigenvalues, eigenvectors = np.linalg.eigh(gradient_gram / gradient_gram.trace())
    points = (eigenvectors * eigenvalues.clip(0) ** 0.5).T @ corners / total
    # Non-negative least squares, with a row that asks for a sum of 1, finds the hull's point nearest the origin.
    shares = nnls(np.vstack([points, np.ones(len(min_weights))]), np.append(np.zeros(len(min_weights)), 1))[0]
    return corners @ shares / shares.sum()


class TaskWeights:
    """The tasks' current weights. Pareto weights come from earlier steps' gradients of the shared embeddings."""

    def __init__(self, tasks: Tasks, pareto: bool, device: torch.device) -> None:
        self.names = [task.name for task in tasks]
        self.configured = np.array([task.weight for task in tasks], float)
        self.min_weights = np.array([task.min_weight for task in tasks], float)
        self.values = torch.tensor(self.configured, dtype=torch.float32, device=device)
        """[tasks]: the weights for the next step."""
        self.is_adaptive = pareto and len(tasks) > 1
        self.products = torch.zeros((len(tasks), len(tasks)) if self.is_adaptive else (0, 0))
        """The running mean of `gradient_products`."""

    def gradient_products(self, task_losses: Tensor, embeddings: Tensor) -> Tensor:
        """Returns the dot products of the tasks' gradients, [tasks * tasks]. They can be summed over ranks."""
        gradients = torch.stack(
            [torch.autograd.grad(loss, embeddings, retain_graph=True)[0].flatten() for loss in task_losses]
        )
        return (gradients @ gradients.T).flatten()

    def update(self, gradient_gram: Tensor) -> None:
        """Takes in a step's `gradient_products`, unless they overflowed, and sets `values`."""
        gradient_gram = gradient_gram.cpu().view_as(self.products)
        if gradient_gram.isfinite().all():
            self.products.lerp_(gradient_gram, 1 - MOMENTUM)
            self._solve()

    def _solve(self) -> None:
        gradient_gram = self.products.double().numpy()
        weights = self.configured.copy()
        # A task that has had no rows keeps its weight, which would otherwise take all that the others can spare.
        active = np.flatnonzero(gradient_gram.diagonal() > 1e-6 * gradient_gram.trace())
        if weights[active].any():
            total = weights[active].sum()
            weights[active] = pareto_weights(gradient_gram[np.ix_(active, active)], self.min_weights[active], total)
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
