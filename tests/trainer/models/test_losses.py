"""The losses and the weights of tasks, against their formulas."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy.optimize import minimize

from trainer.config.sections.tasks import Loss
from trainer.config.tasks import Task, Tasks
from trainer.objectives.ranking.targets import Targets
from trainer.objectives.ranking.task_weights import TaskWeights, pareto_weights

LABELS, USERS = [1, 0, None, 1, 0, 0, 1], ["a", "a", "a", "b", "b", None, None]
WEIGHTS = [1, 2, 3, 0.5, 1, 1, 1]


def chances(outputs):
    return [math.exp(each) / sum(map(math.exp, outputs)) for each in outputs]


def cross_entropy(outputs, label, smoothing=0.0):
    wanted = [(1 - smoothing) * (n == label) + smoothing / len(outputs) for n in range(len(outputs))]
    return -sum(share * math.log(chance) for share, chance in zip(wanted, chances(outputs), strict=True))


def jrc(outputs, row):
    mates = [n for n, user in enumerate(USERS) if LABELS[n] is not None and (n == row or (user and user == USERS[row]))]
    ranking = cross_entropy([outputs[n][LABELS[row]] for n in mates], mates.index(row))
    return 0.3 * cross_entropy(outputs[row], LABELS[row]) + 0.7 * ranking


def focal(outputs, row):
    true = chances([0, *outputs[row]])[LABELS[row]]
    return -(0.25 if LABELS[row] else 0.75) * (1 - true) ** 1.5 * math.log(true)


@pytest.mark.parametrize(
    ("loss", "naive"),
    [
        ("binary_cross_entropy", lambda own, row: cross_entropy([0, *own[row]], LABELS[row])),
        (
            {"type": "binary_cross_entropy", "label_smoothing": 0.2},
            lambda own, row: cross_entropy([0, *own[row]], LABELS[row], 0.2),
        ),
        (
            {"type": "softmax_cross_entropy", "classes": 3, "label_smoothing": 0.2},
            lambda own, row: cross_entropy(own[row], LABELS[row], 0.2),
        ),
        ({"type": "focal", "gamma": 1.5, "alpha": 0.25}, focal),
        ("l2", lambda own, row: (own[row][0] - LABELS[row]) ** 2),
        ({"type": "jrc", "alpha": 0.3, "session": "user"}, jrc),
    ],
)
def test_a_loss_equals_its_formula_and_a_null_label_teaches_nothing(loss, naive):
    tasks = Tasks([Task(name="y", label="y", loss=Loss.parse(loss))])
    rows = pa.table({"y": pa.array(LABELS, pa.float32()), "user": USERS, "w": WEIGHTS})
    targets, generator = Targets.of(rows, tasks, "w", 1, torch.from_numpy), torch.Generator().manual_seed(0)
    outputs = torch.randn(7, tasks.width, generator=generator, requires_grad=True)
    expected = sum(WEIGHTS[row] * naive(outputs.tolist(), row) for row in range(7) if LABELS[row] is not None)
    assert targets.losses(outputs).item() == pytest.approx(expected, rel=1e-5)
    assert (targets[0:3].losses(outputs[:3]) + targets[3:7].losses(outputs[3:])).item() == pytest.approx(expected, 1e-5)
    for scale in (1, 1e4):
        (gradient,) = torch.autograd.grad(targets.losses(outputs * scale), outputs)
        assert gradient.isfinite().all() and not gradient[2].any()
    assert targets.row_weights[2] == 0


def test_spaces_sample_weights_and_thinned_negatives_weigh_each_tasks_rows():
    columns = {"click": [1, 1, 0, None], "buy": [1, None, 0, 1], "cart": [0, 1, 1, 0], "value": [5, None, None, None]}
    rows = pa.table({name: pa.array(own, pa.float32()) for name, own in columns.items()})
    buy = Task(name="buy", label="buy", space="click", sample_weight="value")
    tasks = Tasks([Task(name="click", label="click"), buy, Task(name="cart", label="cart")])
    targets = Targets.of(rows, tasks, None, 0.25, torch.from_numpy)
    assert targets.weights.tolist() == [[1, 1, 4, 0], [5, 0, 0, 0], [1, 1, 4, 1]]
    assert targets.logit_shift == 0


@pytest.mark.parametrize("seed", range(8))
def test_pareto_weights_solve_their_quadratic_program(seed):
    rng = np.random.default_rng(seed)
    gradients = rng.normal(size=(count := 2 + seed % 3, 2 + seed)) * rng.random((count, 1)) * 10.0 ** (seed - 4)
    products, floors = gradients @ gradients.T, rng.random(count) * (seed % 2)
    weights, scaled = pareto_weights(products, floors, count), products / products.trace()
    best = minimize(
        lambda own: own @ scaled @ own,
        np.ones(count),
        bounds=[(floor, None) for floor in floors],
        constraints={"type": "eq", "fun": lambda own: own.sum() - count},
        tol=1e-12,
    )
    assert weights.sum() == pytest.approx(count) and (weights >= floors - 1e-9).all()
    assert weights @ scaled @ weights == pytest.approx(best.fun, abs=1e-7)


def test_a_task_that_has_had_no_rows_keeps_its_weight():
    weights = TaskWeights(Tasks.binary("a", "b", "c"), True, torch.device("cpu"))
    weights.update(torch.diag(torch.tensor([1.0, 2, 0])))
    assert weights.values.tolist() == pytest.approx([4 / 3, 2 / 3, 1])
