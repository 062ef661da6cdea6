"""Converts each of TorchEasyRec's ranking and multi-task models to a recmill `type` and its options."""

from collections.abc import Callable

from recmill.drafting.tzrec.feature_configs.feature_list import unused_name
from recmill.drafting.tzrec.message import Message
from recmill.drafting.tzrec.model_config.groups import FeatureGroups
from recmill.drafting.tzrec.model_config.mlps import MlpConverter, commonest_setting
from recmill.drafting.tzrec.pipeline_text import Spec

# Takes the model's block, and returns its keys of the `model:` section.
Architecture = Callable[[Message, FeatureGroups, MlpConverter], Spec]


def _deep_and_final_sizes(model: Message, mlps: MlpConverter) -> list[int]:
    hidden = mlps.sizes(model, "deep") + mlps.sizes(model, "final")
    if model.has("final"):
        model.child("final").add_note("These layers follow the deep ones, and do not see the model's other parts.")
    return hidden


def _with_wide_part(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    group_members = {name: groups.read_group(name) for name in ("wide", "deep")}
    if model.name == "deepfm":
        group_members["fm"] = groups.read_group("fm" if "fm" in groups.by_name else "deep")
    if model.name == "xdeepfm":
        group_members["cin"] = group_members["wide"]
        model.add_note(
            "The CIN reads the wide group's usual embeddings, and a linear part is added.", "wide_embedding_dim"
        )
    else:
        model.add_note("Each id has one wide weight, which is stored in its embedding row.", "wide_embedding_dim")
    spec: Spec = {"type": model.name, "hidden": _deep_and_final_sizes(model, mlps), "groups": group_members}
    return spec | ({"cin": model.child("cin").integers("cin_layer_size")} if model.name == "xdeepfm" else {})


def _dense_hidden(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    """Converts the bottom MLP without its last layer, which is as wide as an embedding and which recmill adds."""
    for name in groups.by_name:
        groups.read_group(name)
    return {"dense_hidden": mlps.sizes(model, "dense_mlp")[:-1]} if model.has("dense_mlp") else {}


def _dlrm(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    model.accept_defaults(arch_with_sparse=True)
    return {"type": "dlrm", "hidden": mlps.sizes(model, "final")} | _dense_hidden(model, groups, mlps)


def _wukong(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    stack = model.children("wukong_layers")
    spec: Spec = {"type": "wukong", "hidden": mlps.sizes(model, "final"), "layers": len(stack)}
    spec |= commonest_setting("fm_vectors", stack, lambda layer: layer.integer("fmb_feature_num"))
    spec |= commonest_setting("linear_vectors", stack, lambda layer: layer.integer("lcb_feature_num"))
    spec |= commonest_setting("rank", stack, lambda layer: layer.integer("compressed_feature_num", 16))
    spec |= commonest_setting("fm_hidden", stack, lambda layer: layer.child("feature_num_mlp").integers("hidden_units"))
    return spec | _dense_hidden(model, groups, mlps)


def _dcn(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    groups.read_first_group()
    cross = model.child("cross")
    spec: Spec = {"type": "dcn", "cross_layers": cross.integer("cross_num", 3)}
    if model.name == "dcn_v2":
        spec |= {"type": "dcn_v2", "rank": cross.integer("low_rank", 32)}
        if not model.has("deep"):
            return spec | {"structure": "stacked", "hidden": mlps.sizes(model, "final")}
    return spec | {"hidden": _deep_and_final_sizes(model, mlps)}


def _masknet(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    groups.read_first_group()
    module = model.child("mask_net_module")
    block = module.child("mask_block")
    return {
        "type": "masknet",
        "hidden": mlps.sizes(module, "top_mlp"),
        "blocks": module.integer("n_mask_blocks"),
        "block_dim": block.integer("hidden_dim"),
        "ratio": block.number("reduction_ratio", 1) or 1,
        "structure": "parallel" if module.flag("use_parallel", True) else "serial",
    }


def _multi_tower(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    towers = model.children("towers")
    group_members = {}
    for tower in towers:
        group_members[tower.text("input")] = groups.read_group(tower.text("input"))
    for tower in model.children("din_towers"):
        group_members[tower.text("input")] = groups.read_sequence_group(tower.text("input"), tower, "din")
        tower.add_note("Its result goes through a tower too, before the final layers.")
    spec: Spec = {"type": "multi_tower", "hidden": mlps.sizes(model, "final"), "groups": group_members}
    return spec | commonest_setting("tower", towers, lambda tower: mlps.sizes(tower, "mlp"))


def _rocket_launching(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    groups.read_first_group()
    model.accept_defaults(feature_based_distillation=False)
    model.add_note("The light net's loss for differing from the booster's logits has the weight `hint`.")
    sizes = {"hidden": "light_mlp", "shared": "share_mlp", "booster": "booster_mlp"}
    return {"type": "rocket_launching"} | {key: mlps.sizes(model, name) for key, name in sizes.items()}


def _towers(model: Message, mlps: MlpConverter) -> Spec:
    return commonest_setting("tower", model.children("task_towers"), lambda tower: mlps.sizes(tower, "mlp"))


def _shared_bottom(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    groups.read_first_group()
    return {"type": "shared_bottom", "hidden": []} | _towers(model, mlps)


def _mmoe(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    groups.read_first_group()
    spec: Spec = {"type": "mmoe", "hidden": mlps.sizes(model, "expert_mlp"), "experts": model.integer("num_expert", 3)}
    return spec | _towers(model, mlps)


def _ple(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    groups.read_first_group()
    levels = model.children("extraction_networks")
    hidden = []
    for level in levels:
        level.mark_read("network_name")
        task_sizes = mlps.sizes(level, "task_expert_net")
        shared_sizes = mlps.sizes(level, "share_expert_net")
        hidden += task_sizes[-1:]
        if len(task_sizes) > 1 or shared_sizes not in ([], task_sizes):
            level.add_note(f"Each expert of this level is one layer, {task_sizes[-1] if task_sizes else 0} wide.")
    spec: Spec = {"type": "ple", "hidden": hidden}
    spec |= commonest_setting("task_experts", levels, lambda level: level.integer("expert_num_per_task"))
    spec |= commonest_setting("shared_experts", levels, lambda level: level.integer("share_num", 0) or 1)
    return spec | _towers(model, mlps)


def _with_dependent_towers(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    """DBMTL and DC2VR, in which a task's tower may read the outputs of other towers."""
    groups.read_first_group()
    spec: Spec = {"type": model.name, "hidden": mlps.sizes(model, "bottom_mlp")} | _towers(model, mlps)
    experts = model.integer("num_expert", 3)
    if model.has("expert_mlp"):
        spec |= {"experts": experts, "expert": mlps.sizes(model, "expert_mlp")}
    key = "relation" if model.name == "dbmtl" else "intervention"
    dependent_towers = [tower for tower in model.children("task_towers") if tower.has(f"{key}_tower_names")]
    spec[f"{key}s"] = {
        unused_name(tower.text("tower_name"), ()): [unused_name(name, ()) for name in tower.texts(f"{key}_tower_names")]
        for tower in dependent_towers
    }
    if model.name == "dbmtl":
        return spec | commonest_setting(
            "relation_hidden", dependent_towers, lambda tower: mlps.sizes(tower, "relation_mlp")
        )
    for tower in model.children("task_towers"):
        if tower not in dependent_towers:
            tower.mark_read("low_rank_dim", "dropout_ratio")
        elif tower.number("dropout_ratio", 0.1):
            tower.add_note("An intervention has no dropout.", "dropout_ratio")
    return spec | commonest_setting("rank", dependent_towers, lambda tower: tower.integer("low_rank_dim"))


def _pepnet(model: Message, groups: FeatureGroups, mlps: MlpConverter) -> Spec:
    main = groups.read_group(model.text("main_group_name", "all"))
    gate_groups = {}
    for recmill_name, tzrec_name in (("domain", "domain"), ("prior", "uia")):
        if (name := model.text(f"{tzrec_name}_group_name", tzrec_name)) not in groups.by_name:
            model.add_note(
                f"It has no group {name}. recmill always has that gate, and chooses its features by their size."
            )
            continue
        gate_groups[recmill_name] = groups.read_group(name)
        if others := [feature for feature in gate_groups[recmill_name] if feature not in main]:
            groups.by_name[name].add_note(f"The towers also read {', '.join(others)} directly.")
    model.accept_defaults(epnet_gamma=2, ppnet_gamma=2)
    hidden = mlps.sizes(model, prefix="ppnet_")
    if tower := _towers(model, mlps).get("tower"):
        model.add_note("Each task's own layers follow ppnet_hidden_units in `hidden`, and are gated as those are.")
    spec: Spec = {"type": "pepnet", "hidden": hidden + (tower or []), "groups": gate_groups}
    return spec | ({"gate_hidden": model.integer("epnet_hidden_unit")} if model.has("epnet_hidden_unit") else {})


ARCHITECTURES: dict[str, Architecture] = {
    "wide_and_deep": _with_wide_part,
    "deepfm": _with_wide_part,
    "xdeepfm": _with_wide_part,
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
    "dbmtl": _with_dependent_towers,
    "dc2vr": _with_dependent_towers,
    "pepnet": _pepnet,
}
