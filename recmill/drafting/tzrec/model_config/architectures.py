"""For each of TorchEasyRec's models that recmill has, its type and its own options."""

from collections.abc import Callable

from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.feature_configs.feature_list import fresh_name
from recmill.drafting.tzrec.message import Message
from recmill.drafting.tzrec.model_config.groups import Groups
from recmill.drafting.tzrec.model_config.mlps import Layers, one_for_all

Architecture = Callable[[Message, Groups, Layers], Spec]


def _with_final(model: Message, layers: Layers) -> list[int]:
    hidden = layers.of(model, "deep") + layers.of(model, "final")
    if model.has("final"):
        model.child("final").note("These layers follow the deep ones, and do not see the model's other parts.")
    return hidden


def _wide(model: Message, groups: Groups, layers: Layers) -> Spec:
    found = {name: groups.members(name) for name in ("wide", "deep")}
    if model.name == "deepfm":
        found["fm"] = groups.members("fm" if "fm" in groups.all else "deep")
    if model.name == "xdeepfm":
        found["cin"] = found["wide"]
        model.note("The CIN reads the wide group's usual embeddings, and a linear part is added.", "wide_embedding_dim")
    else:
        model.note("An id has one wide weight, which lies in its embedding's row.", "wide_embedding_dim")
    spec: Spec = {"type": model.name, "hidden": _with_final(model, layers), "groups": found}
    return spec | ({"cin": model.child("cin").counts("cin_layer_size")} if model.name == "xdeepfm" else {})


def _dense_hidden(model: Message, groups: Groups, layers: Layers) -> Spec:
    """The last layer is as wide as an embedding, and recmill adds it."""
    for name in groups.all:
        groups.members(name)
    return {"dense_hidden": layers.of(model, "dense_mlp")[:-1]} if model.has("dense_mlp") else {}


def _dlrm(model: Message, groups: Groups, layers: Layers) -> Spec:
    model.usual(arch_with_sparse=True)
    return {"type": "dlrm", "hidden": layers.of(model, "final")} | _dense_hidden(model, groups, layers)


def _wukong(model: Message, groups: Groups, layers: Layers) -> Spec:
    stack = model.children("wukong_layers")
    spec: Spec = {"type": "wukong", "hidden": layers.of(model, "final"), "layers": len(stack)}
    spec |= one_for_all("fm_vectors", stack, lambda each: each.count("fmb_feature_num"))
    spec |= one_for_all("linear_vectors", stack, lambda each: each.count("lcb_feature_num"))
    spec |= one_for_all("rank", stack, lambda each: each.count("compressed_feature_num", 16))
    spec |= one_for_all("fm_hidden", stack, lambda each: each.child("feature_num_mlp").counts("hidden_units"))
    return spec | _dense_hidden(model, groups, layers)


def _dcn(model: Message, groups: Groups, layers: Layers) -> Spec:
    groups.first()
    cross = model.child("cross")
    spec: Spec = {"type": "dcn", "cross_layers": cross.count("cross_num", 3)}
    if model.name == "dcn_v2":
        spec |= {"type": "dcn_v2", "rank": cross.count("low_rank", 32)}
        if not model.has("deep"):
            return spec | {"structure": "stacked", "hidden": layers.of(model, "final")}
    return spec | {"hidden": _with_final(model, layers)}


def _masknet(model: Message, groups: Groups, layers: Layers) -> Spec:
    groups.first()
    module = model.child("mask_net_module")
    block = module.child("mask_block")
    return {
        "type": "masknet",
        "hidden": layers.of(module, "top_mlp"),
        "blocks": module.count("n_mask_blocks"),
        "block_dim": block.count("hidden_dim"),
        "ratio": block.number("reduction_ratio", 1) or 1,
        "structure": "parallel" if module.flag("use_parallel", True) else "serial",
    }


def _multi_tower(model: Message, groups: Groups, layers: Layers) -> Spec:
    towers, found = model.children("towers"), {}
    for tower in towers:
        found[tower.text("input")] = groups.members(tower.text("input"))
    for tower in model.children("din_towers"):
        found[tower.text("input")] = groups.encoded(tower.text("input"), tower, "din")
        tower.note("Its result goes through a tower too, before the final layers.")
    spec: Spec = {"type": "multi_tower", "hidden": layers.of(model, "final"), "groups": found}
    return spec | one_for_all("tower", towers, lambda each: layers.of(each, "mlp"))


def _rocket_launching(model: Message, groups: Groups, layers: Layers) -> Spec:
    groups.first()
    model.usual(feature_based_distillation=False)
    model.note("The light net's loss for differing from the booster's logits has the weight `hint`.")
    sizes = {"hidden": "light_mlp", "shared": "share_mlp", "booster": "booster_mlp"}
    return {"type": "rocket_launching"} | {key: layers.of(model, name) for key, name in sizes.items()}


def _towers(model: Message, layers: Layers) -> Spec:
    return one_for_all("tower", model.children("task_towers"), lambda each: layers.of(each, "mlp"))


def _shared_bottom(model: Message, groups: Groups, layers: Layers) -> Spec:
    groups.first()
    return {"type": "shared_bottom", "hidden": []} | _towers(model, layers)


def _mmoe(model: Message, groups: Groups, layers: Layers) -> Spec:
    groups.first()
    spec: Spec = {"type": "mmoe", "hidden": layers.of(model, "expert_mlp"), "experts": model.count("num_expert", 3)}
    return spec | _towers(model, layers)


def _ple(model: Message, groups: Groups, layers: Layers) -> Spec:
    groups.first()
    levels, hidden = model.children("extraction_networks"), []
    for level in levels:
        level.settle("network_name")
        own, shared = layers.of(level, "task_expert_net"), layers.of(level, "share_expert_net")
        hidden += own[-1:]
        if own[1:] or shared not in ([], own):
            level.note(f"Each expert of this level is one layer, {own[-1] if own else 0} wide.")
    spec: Spec = {"type": "ple", "hidden": hidden}
    spec |= one_for_all("task_experts", levels, lambda each: each.count("expert_num_per_task"))
    spec |= one_for_all("shared_experts", levels, lambda each: each.count("share_num", 0) or 1)
    return spec | _towers(model, layers)


def _branches(model: Message, groups: Groups, layers: Layers) -> Spec:
    """DBMTL and DC2VR."""
    groups.first()
    spec: Spec = {"type": model.name, "hidden": layers.of(model, "bottom_mlp")} | _towers(model, layers)
    experts = model.count("num_expert", 3)
    spec |= {"experts": experts, "expert": layers.of(model, "expert_mlp")} if model.has("expert_mlp") else {}
    key = "relation" if model.name == "dbmtl" else "intervention"
    later = [each for each in model.children("task_towers") if each.has(f"{key}_tower_names")]
    spec[f"{key}s"] = {
        fresh_name(each.text("tower_name"), ()): [fresh_name(name, ()) for name in each.texts(f"{key}_tower_names")]
        for each in later
    }
    if model.name == "dbmtl":
        return spec | one_for_all("relation_hidden", later, lambda each: layers.of(each, "relation_mlp"))
    for tower in model.children("task_towers"):
        if tower not in later:
            tower.settle("low_rank_dim", "dropout_ratio")
        elif tower.number("dropout_ratio", 0.1):
            tower.note("An intervention has no dropout.", "dropout_ratio")
    return spec | one_for_all("rank", later, lambda each: each.count("low_rank_dim"))


def _pepnet(model: Message, groups: Groups, layers: Layers) -> Spec:
    main = groups.members(model.text("main_group_name", "all"))
    found = {}
    for ours, theirs in (("domain", "domain"), ("prior", "uia")):
        if (name := model.text(f"{theirs}_group_name", theirs)) not in groups.all:
            model.note(f"It has no group {name}. recmill always has that gate, and chooses its features by their size.")
            continue
        found[ours] = groups.members(name)
        if others := [each for each in found[ours] if each not in main]:
            groups.all[name].note(f"The towers also read {', '.join(others)} directly.")
    model.usual(epnet_gamma=2, ppnet_gamma=2)
    hidden = layers.of(model, prefix="ppnet_")
    if tower := _towers(model, layers).get("tower"):
        model.note("Each task's own layers follow ppnet_hidden_units in `hidden`, and are gated as those are.")
    spec: Spec = {"type": "pepnet", "hidden": hidden + (tower or []), "groups": found}
    return spec | ({"gate_hidden": model.count("epnet_hidden_unit")} if model.has("epnet_hidden_unit") else {})


ARCHITECTURES: dict[str, Architecture] = {
    "wide_and_deep": _wide,
    "deepfm": _wide,
    "xdeepfm": _wide,
    "dlrm": _dlrm,
    "wukong": _wukong,
    "dcn_v1": _dcn,
    "dcn_v2": _dcn,
    "mask_net": _masknet,
    "multi_tower": _multi_tower,
    "multi_tower_din": _multi_tower,
    "multi_tower_din_trt": _multi_tower,
    "rocket_launching": _rocket_launching,
    "simple_multi_task": _shared_bottom,
    "mmoe": _mmoe,
    "ple": _ple,
    "dbmtl": _branches,
    "dc2vr": _branches,
    "pepnet": _pepnet,
}
