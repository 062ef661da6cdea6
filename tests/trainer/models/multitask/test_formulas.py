"""Each multi-task model against its paper's formula, written naively: a row at a time, and with loops."""

import torch
from torch.testing import assert_close

from tests.trainer.models.tiny_models import FEATURES, TASKS, forward_row, run_on_random_rows, tiny_model
from trainer.models.multitask.dc2vr import orthonormalize


def mix(gate, x, expert_outputs):
    """Returns the experts' outputs, averaged with the softmax weights that `gate` gives the input `x`."""
    weights = (gate.weights.weight @ x).exp()
    return sum(weight * output for weight, output in zip(weights / weights.sum(), expert_outputs, strict=True))


def forward_by_task(towers, task_inputs):
    """Runs each task's module on that task's input, and concatenates the outputs."""
    return torch.cat(list(map(forward_row, towers, task_inputs)))


def test_shared_bottom_feeds_every_tower_from_one_mlp():
    model = tiny_model("shared_bottom", tasks=TASKS)
    for embeddings, numbers, outputs in run_on_random_rows(model):
        shared = forward_row(model.deep, torch.cat([*embeddings, numbers]))
        assert_close(outputs, forward_by_task(model.towers, [shared] * 3))


def test_mmoe_mixes_the_same_experts_for_each_task():
    model = tiny_model("mmoe", tasks=TASKS)
    for embeddings, numbers, outputs in run_on_random_rows(model):
        x = torch.cat([*embeddings, numbers])
        expert_outputs = [forward_row(expert, x) for expert in model.mixture.experts]
        mixtures = [mix(gate, x, expert_outputs) for gate in model.mixture.gates]
        assert_close(outputs, forward_by_task(model.towers, mixtures))


def test_ple_mixes_a_tasks_experts_with_the_shared_ones_on_each_level():
    model = tiny_model("ple", tasks=TASKS, task_experts=2, shared_experts=1)
    for embeddings, numbers, outputs in run_on_random_rows(model):
        shared = torch.cat([*embeddings, numbers])
        by_task = [shared] * 3
        for level in model.levels:
            # `level.experts` has a list for each of the three tasks, and then the list of shared experts.
            shared_outputs = [forward_row(expert, shared) for expert in level.experts[3]]
            task_outputs = [[forward_row(expert, by_task[task]) for expert in level.experts[task]] for task in range(3)]
            by_task = [mix(level.gates[task], by_task[task], task_outputs[task] + shared_outputs) for task in range(3)]
            if level is not model.levels[-1]:
                all_outputs = task_outputs[0] + task_outputs[1] + task_outputs[2] + shared_outputs
                shared = mix(level.shared_gate, shared, all_outputs)
        assert_close(outputs, forward_by_task(model.towers, by_task))


def test_dbmtl_gives_a_task_its_parents_vectors():
    model = tiny_model("dbmtl", tasks=TASKS, relations={"cart": "click", "buy": ["cart"]})
    for embeddings, numbers, outputs in run_on_random_rows(model):
        shared = forward_row(model.deep, torch.cat([*embeddings, numbers]))
        click, cart, buy = (forward_row(tower, shared) for tower in model.towers)
        cart = forward_row(model.relations[1], torch.cat([cart, click]))
        buy = forward_row(model.relations[2], torch.cat([buy, cart]))
        assert_close(outputs, forward_by_task(model.heads, (click, cart, buy)))


def gram_schmidt(weight):
    basis = []
    for column in weight.T:
        remainder = column - sum((column @ other) * other for other in basis)
        basis.append(remainder / remainder.norm())
    return torch.stack(basis, 1)


def test_orthonormalize_equals_gram_schmidt():
    torch.manual_seed(0)
    weight = torch.randn(6, 3).double()
    assert_close(orthonormalize(weight), gram_schmidt(weight))


def test_dc2vr_removes_earlier_tasks_from_later_ones_and_sends_them_no_gradient():
    model = tiny_model("dc2vr", tasks=TASKS, experts=2)
    for embeddings, numbers, outputs in run_on_random_rows(model):
        vectors = [batch[0] for batch in model.task_vectors(embeddings[None], numbers[None])]
        for task in (1, 2):
            basis, confounder_basis = map(gram_schmidt, model.interventions[str(task)].parameters())
            confounder = sum(vectors[:task]) / task
            vectors[task] = vectors[task] + basis @ (basis.T @ vectors[task] - confounder_basis.T @ confounder)
        assert_close(outputs, forward_by_task(model.heads, vectors))
    last_task_output = outputs[2]  # of the last row
    first_tower_weight = model.towers[0][0].weight
    assert not torch.autograd.grad(last_task_output, first_tower_weight)[0].any()


def test_pepnet_gates_its_inputs_by_small_tables_and_its_layers_by_large_ones():
    model = tiny_model("pepnet", FEATURES | {"b": {"type": "id", "num_buckets": 500}}, TASKS[:2], hidden=[6, 3])

    def gate(unit, *inputs):
        return 2 / (1 + (-unit.layers[2](unit.layers[0](torch.cat(inputs)).relu())).exp())

    for (a, b, c), numbers, outputs in run_on_random_rows(model):
        x = torch.cat([a, b, c, numbers])
        scaled = gate(model.embedding_gate, a, c, x) * x
        for task in range(2):
            hidden = scaled
            for unit, layers in zip(model.layer_gates, model.layers, strict=True):
                hidden = forward_row(layers[task], hidden) * gate(unit, b, scaled).view(2, -1)[task]
            assert_close(outputs[task], model.heads[task](hidden)[0])

    prior, x = (torch.randn(1, width).double().requires_grad_() for width in (8, 14))
    model.embedding_gate(prior, x).sum().backward()
    assert x.grad is None and prior.grad.any()
