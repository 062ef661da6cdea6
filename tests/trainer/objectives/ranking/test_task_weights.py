"""The Pareto weights of tasks."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from trainer.config.tasks import Tasks
from trainer.objectives.ranking.task_weights import TaskWeights, pareto_weights


@pytest.mark.parametrize("seed", range(8))
def test_pareto_weights_solve_their_quadratic_program(seed):
    """The seed also varies the number of tasks, the gradients' length and scale, and whether weights have minimums."""
    rng = np.random.default_rng(seed)
    task_count = 2 + seed % 3
    gradients = rng.normal(size=(task_count, 2 + seed)) * rng.random((task_count, 1)) * 10.0 ** (seed - 4)
    gradient_gram = gradients @ gradients.T
    min_weights = rng.random(task_count) * (seed % 2)
    weights = pareto_weights(gradient_gram, min_weights, task_count)

    scaled = gradient_gram / gradient_gram.trace()
    scipy_solution = minimize(
        lambda x: x @ scaled @ x,
        np.ones(task_count),
        bounds=[(floor, None) for floor in min_weights],
        constraints={"type": "eq", "fun": lambda x: x.sum() - task_count},
        tol=1e-12,
    )
    assert weights.sum() == pytest.approx(task_count) and (weights >= min_weights - 1e-9).all()
    assert weights @ scaled @ weights == pytest.approx(scipy_solution.fun, abs=1e-7)


def test_a_task_that_has_had_no_rows_keeps_its_weight():
    weights = TaskWeights(Tasks.binary("a", "b", "c"), True, torch.device("cpu"))
    # The argument is the Gram matrix of the tasks' gradients. A task without rows has a gradient of 0.
    weights.update(torch.diag(torch.tensor([1.0, 2, 0])))
    assert weights.values.tolist() == pytest.approx([4 / 3, 2 / 3, 1])
