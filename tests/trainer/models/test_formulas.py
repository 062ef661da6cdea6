"""Each model's own layers against their formula, written naively: a row at a time, and with loops."""

from itertools import combinations

import pytest
import torch
from torch import nn

from features.config.feature_set import FeatureSet
from features.config.pipeline import MULTI_TASK_TYPES
from features.runtime.errors import RecmillError
from trainer.config.sections.model import ModelSpec
from trainer.config.tasks import Tasks
from trainer.models import MODEL_TYPES
from trainer.models.base import NORM_EPSILON, ModelWithEncoder
from trainer.models.building import build_model
from trainer.models.layers.mlp import Dice
from trainer.models.multitask.dc2vr import orthonormalize

IDS = {name: {"type": "id", "num_buckets": 5} for name in "abc"}
FEATURES = IDS | {"x": {"type": "raw", "value_dim": 2}}
close = torch.testing.assert_close


def model(kind, features=FEATURES, tasks=("click",), **options):
    """In doubles, and with no weight left at 0 or 1."""
    torch.manual_seed(0)
    spec = ModelSpec.parse({"type": kind, "embedding_dim": 4} | options, under="model")
    made = build_model(spec, Tasks.binary(*tasks), FeatureSet.parse({"features": features})).double().eval()
    for weight in made.parameters():
        weight.data += torch.randn_like(weight) / 10
    return made


def rows(made, fields=3, numbers=2):
    """Each row's embeddings, numbers and outputs."""
    inputs = torch.randn(5, fields, made.table_dim).double(), torch.randn(5, numbers).double()
    return zip(*inputs, made(*inputs), strict=True)


def on(layer, *values):
    return layer(*(each[None] for each in values))[0]


def normed(values, layer):
    return (values - values.mean()) / (values.var(correction=0) + layer.eps).sqrt() * layer.weight + layer.bias


def mixed(gate, values, opinions):
    shares = (gate.weights.weight @ values).exp()
    return sum(share * opinion for share, opinion in zip(shares / shares.sum(), opinions, strict=True))


def test_wide_and_deep_reads_each_part_from_its_group():
    made = model("wide_and_deep", tasks=("click", "buy"), groups={"wide": ["a", "x"], "deep": ["b", "c"]})
    for row, x, outputs in rows(made):
        close(outputs, row[0, 4:6] + made.wide.weight @ x + on(made.deep, torch.cat([row[1, :4], row[2, :4]])))


def test_deepfm():
    made = model("deepfm")
    for row, x, outputs in rows(made):
        pairs = sum(u @ v for u, v in combinations(row[:, :4], 2))
        close(outputs, row[:, 4].sum() + x @ made.number_weights + pairs + on(made.deep, torch.cat([*row[:, :4], x])))


def test_deepfm_with_groups_and_tasks():
    made = model("deepfm", tasks=("click", "buy"), groups={"fm": ["a", "c"]})
    for row, x, outputs in rows(made):
        wide, deep = row[:, 4:6].sum(0) + made.wide.weight @ x, on(made.deep, torch.cat([*row[:, :4], x]))
        close(outputs, wide + made.scales * (row[0, :4] @ row[2, :4]) + deep)


@pytest.mark.parametrize("width", [0, 2])
def test_dlrm(width):
    made = model("dlrm", FEATURES if width else IDS)
    for row, x, outputs in rows(made, numbers=width):
        vectors = [made.bottom(x), *row] if width else list(row)
        dots = torch.stack([u @ v for u, v in combinations(vectors, 2)])
        close(outputs, on(made.top, torch.cat([*vectors, dots])))


def test_dcn():
    made = model("dcn")
    for row, x, outputs in rows(made):
        crossed = first = torch.cat([*row, x])
        for layer in made.cross:
            crossed = torch.outer(first, crossed) @ layer.weights.weight[0] + layer.bias + crossed
        close(outputs, made.head(torch.cat([crossed, on(made.deep, first)])))


@pytest.mark.parametrize(("rank", "structure"), [(None, "parallel"), (3, "stacked")])
def test_dcn_v2(rank, structure):
    made = model("dcn_v2", rank=rank, structure=structure)
    for row, x, outputs in rows(made):
        crossed = first = torch.cat([*row, x])
        for layer in made.cross:
            matrix, bias = (layer[1].weight @ layer[0].weight, layer[1].bias) if rank else (layer.weight, layer.bias)
            crossed = torch.diag(first) @ (matrix @ crossed + bias) + crossed
        close(outputs, made.head(on(made.deep, crossed) if rank else torch.cat([crossed, on(made.deep, first)])))


def test_xdeepfm():
    made = model("xdeepfm", cin=[2, 5])
    for row, x, outputs in rows(made):
        first, last, sums = row[:, :4], row[:, :4], []
        for layer in made.cin.layers:
            last = [
                sum(filter[i, j] * last[i] * first[j] for i in range(len(last)) for j in range(3))
                for filter in layer.weight.view(-1, len(last), 3)
            ]
            sums += [vector.sum() for vector in last]
        wide = row[:, 4].sum() + made.wide.weight @ x
        close(outputs, wide + made.head(torch.stack(sums)) + on(made.deep, torch.cat([*first, x])))


@pytest.mark.parametrize("structure", ["parallel", "serial"])
def test_masknet(structure):
    made = model("masknet", structure=structure, block_dim=6, ratio=2)
    assert made.field_norm.eps == NORM_EPSILON
    for row, x, outputs in rows(made):
        raw, results = torch.cat([*row, x]), [torch.cat([*(normed(field, made.field_norm) for field in row), x])]
        for block in made.blocks:
            widen, _, narrow = block.mask
            masked = narrow(widen(raw).relu()) * results[-1 if structure == "serial" else 0]
            assert widen.out_features == 2 * len(masked)
            results.append(normed(block.layer[0].weight @ masked, block.layer[1]).relu())
        close(outputs, on(made.top, results[-1] if structure == "serial" else torch.cat(results[1:])))


def test_wukong():
    made = model("wukong", fm_vectors=3, linear_vectors=2, rank=2)
    for row, x, outputs in rows(made):
        vectors = torch.stack([on(made.bottom, x), *row])
        for layer in made.layers:
            dots = torch.stack([torch.stack([u @ v for v in vectors]) for u in vectors]) @ layer.compress.weight.T
            machine = on(layer.fm[1], normed(dots.flatten(), layer.fm[0])).view(3, 4)
            residual = vectors if len(vectors) == 5 else layer.residual.weight @ vectors
            summed = torch.cat([machine, layer.linear.weight @ vectors]) + residual
            vectors = torch.stack([normed(each, layer.norm) for each in summed])
        close(outputs, on(made.top, vectors.flatten()))


def test_multi_tower_has_a_tower_for_each_group_and_for_each_kind_of_the_rest():
    made = model("multi_tower", groups={"user": ["a", "c"]})
    for row, x, outputs in rows(made):
        parts = [on(tower, own) for tower, own in zip(made.towers, [row[[0, 2]].flatten(), row[1], x], strict=True)]
        close(outputs, on(made.top, torch.cat(parts)))


def test_dice():
    dice, values = Dice(3), torch.randn(40, 3) * 3 + 1
    dice.slope.data.normal_()
    above = 1 / (1 + (-(values - values.mean(0)) / (values.var(0, correction=0) + 1e-8).sqrt()).exp())
    close(dice(values), above * values + (1 - above) * dice.slope * values)
    layers = [type(each) for each in model("din", norm="layer", dropout=0.1, hidden=[4]).deep]
    assert layers[1:] == [nn.LayerNorm, Dice, nn.Dropout, nn.Linear]


class Squares:
    def losses(self, outputs):
        return outputs.square().sum(0)

    def distances(self, outputs, others):
        return (outputs - others).square().sum(0)


def test_rocket_launching_serves_the_light_net_and_its_hint_leaves_the_booster_alone():
    made, inputs = model("rocket_launching", shared=[7], hint=0.3), (torch.randn(5, 3, 4).double(), torch.ones(5, 2))
    shared = made.shared(torch.cat([inputs[0].flatten(1), inputs[1]], 1))
    light, booster = made.light(shared), made.booster(shared)
    close(made(*inputs), light)
    (loss,) = made.losses(*inputs, Squares())
    close(loss, (light**2 + booster**2 + 0.3 * (light - booster) ** 2).sum())
    close(*(torch.autograd.grad(each, made.booster[0].weight) for each in (loss, booster.square().sum())))


TASKS = ("click", "cart", "buy")


def test_shared_bottom():
    made = model("shared_bottom", tasks=TASKS)
    for row, x, outputs in rows(made):
        close(outputs, torch.cat([on(tower, on(made.deep, torch.cat([*row, x]))) for tower in made.towers]))


def test_mmoe():
    made = model("mmoe", tasks=TASKS)
    for row, x, outputs in rows(made):
        opinions = [on(expert, values := torch.cat([*row, x])) for expert in made.mixture.experts]
        gated = [mixed(gate, values, opinions) for gate in made.mixture.gates]
        close(outputs, torch.cat(list(map(on, made.towers, gated))))


def test_ple():
    made = model("ple", tasks=TASKS, task_experts=2, shared_experts=1)
    for row, x, outputs in rows(made):
        own, shared = [torch.cat([*row, x])] * 3, torch.cat([*row, x])
        for level in made.levels:
            common = [on(expert, shared) for expert in level.experts[3]]
            special = [[on(expert, own[task]) for expert in level.experts[task]] for task in range(3)]
            own = [mixed(level.gates[task], own[task], special[task] + common) for task in range(3)]
            everyone = special[0] + special[1] + special[2] + common
            shared = None if level is made.levels[-1] else mixed(level.shared_gate, shared, everyone)
        close(outputs, torch.cat(list(map(on, made.towers, own))))


def test_dbmtl():
    made = model("dbmtl", tasks=TASKS, relations={"cart": "click", "buy": ["cart"]})
    for row, x, outputs in rows(made):
        click, cart, buy = (on(tower, on(made.deep, torch.cat([*row, x]))) for tower in made.towers)
        cart = on(made.relations[1], torch.cat([cart, click]))
        buy = on(made.relations[2], torch.cat([buy, cart]))
        close(outputs, torch.cat(list(map(on, made.heads, (click, cart, buy)))))


def gram_schmidt(weight):
    columns = []
    for column in weight.T:
        rest = column - sum((column @ other) * other for other in columns)
        columns.append(rest / rest.norm())
    return torch.stack(columns, 1)


def test_dc2vr_takes_earlier_tasks_out_of_later_ones_and_leaves_them_be():
    made = model("dc2vr", tasks=TASKS, experts=2)
    close(orthonormalize(weight := torch.randn(6, 3).double()), gram_schmidt(weight))
    for row, x, outputs in rows(made):
        vectors = [each[0] for each in made.branches(row[None], x[None])]
        for task in (1, 2):
            own, theirs = map(gram_schmidt, made.interventions[str(task)].parameters())
            vectors[task] = vectors[task] + own @ (own.T @ vectors[task] - theirs.T @ (sum(vectors[:task]) / task))
        close(outputs, torch.cat(list(map(on, made.heads, vectors))))
    assert not torch.autograd.grad(outputs[2], made.towers[0][0].weight)[0].any()


def test_pepnet_gates_by_the_few_valued_ids_and_by_the_many_valued():
    made = model("pepnet", FEATURES | {"b": {"type": "id", "num_buckets": 500}}, TASKS[:2], hidden=[6, 3])

    def gate(unit, *inputs):
        return 2 / (1 + (-unit.layers[2](unit.layers[0](torch.cat(inputs)).relu())).exp())

    for row, x, outputs in rows(made):
        scaled = gate(made.embedding_gate, row[0], row[2], *row, x) * torch.cat([*row, x])
        for task in range(2):
            values = scaled
            for unit, layers in zip(made.layer_gates, made.layers, strict=True):
                values = on(layers[task], values) * gate(unit, row[1], scaled).view(2, -1)[task]
            close(outputs[task], made.heads[task](values)[0])
    prior, values = (torch.randn(1, width).double().requires_grad_() for width in (8, 14))
    made.embedding_gate(prior, values).sum().backward()
    assert values.grad is None and prior.grad.any()


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_each_takes_one_id_alone_and_any_tasks_and_torch_can_export_it(kind):
    made = model(kind, {"a": IDS["a"]}, TASKS if kind in MULTI_TASK_TYPES else TASKS[:2]).float()
    inputs, rows = (torch.randn(5, 1, made.table_dim), torch.empty(5, 0)), torch.export.Dim("rows", min=1, max=99)
    program = torch.export.export(ModelWithEncoder(made), inputs, dynamic_shapes=({0: rows}, {0: rows})).module()
    close(program(inputs[0][:1], inputs[1][:1]), made(*inputs)[:1])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("deepfm", {"hiden": [8]}, 'model: unknown key "hiden". Did you mean "hidden"'),
        ("mmoe", {"taks": ["click"]}, 'unknown key "taks". Did you mean "tasks"'),
        ("deepfm", {"embedding_dim": 10}, "model.embedding_dim: should be a multiple of 4"),
        ("deepfm", {"features": {"x": {"type": "raw"}}}, "needs a feature with an embedding"),
        ("deepfm", {"groups": {"wid": ["a"]}}, 'deepfm has no group "wid". Did you mean "wide"'),
        ("dcn", {"groups": {"deep": ["a"]}}, "reads all features alike"),
        ("xdeepfm", {"groups": {"cin": ["x"]}}, "cin needs a feature with an embedding"),
        ("dbmtl", {"tasks": TASKS, "relations": {"click": "buy"}}, "click depends on buy, which must then come before"),
        ("dc2vr", {"tasks": TASKS, "interventions": {"buy": "clik"}}, 'no task "clik". Did you mean "click"'),
        ("dc2vr", {"rank": 33}, "cannot be over the width of a tower, 32"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(RecmillError, match=message):
        model(kind, **options)
