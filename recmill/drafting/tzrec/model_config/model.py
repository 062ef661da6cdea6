"""`model_config` as the `model:` section."""

from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.feature_configs.feature_list import FeatureList
from recmill.drafting.tzrec.feature_configs.operators import checked
from recmill.drafting.tzrec.message import Message
from recmill.drafting.tzrec.model_config.architectures import ARCHITECTURES
from recmill.drafting.tzrec.model_config.groups import Groups
from recmill.drafting.tzrec.model_config.mlps import Layers
from recmill.drafting.tzrec.model_config.retrieval import MATCHING, Matching
from recmill.drafting.tzrec.model_config.tasks import Objectives

_BESIDE_THE_MODEL = ("feature_groups", "losses", "metrics", "train_metrics", "variational_dropout")


def convert_model(config: Message, features: FeatureList, objectives: Objectives) -> Spec:
    """Also settles which features are stubs, and which share a table."""
    names = [each.name for each in config.fields if isinstance(each, Message) and each.name not in _BESIDE_THE_MODEL]
    model = config.one_of(known := [*ARCHITECTURES, *MATCHING]) or config.one_of(names)
    if model is None or model.name not in known:
        return _stand_in(config, model, features, objectives)
    groups, layers = Groups(config, features), Layers()
    if retrieves := model.name in MATCHING:
        spec = Matching(model, groups, layers, objectives).convert() | layers.style()
    else:
        spec = ARCHITECTURES[model.name](model, groups, layers) | layers.style()
    groups.drop_others()
    features.finish(groups.read, groups.stepped)
    model.note("Trained weights are not carried over. Layers start from other values, and may differ in details.")
    if groups.sequences:
        model.note("A feature has one table, where TorchEasyRec has another for its use with sequences.")

    spec = {"type": spec["type"], "embedding_dim": features.embedding_dim()} | spec
    if retrieves:
        spec["label"] = next(iter(objectives.labels.values()))
    elif towers := model.children("task_towers"):
        spec |= objectives.several(config, towers)
    else:
        spec |= objectives.single(config)
    if spec["type"] not in ("multi_tower", "pepnet", *MATCHING) and "groups" in spec:
        # A group of everything is the default, and DeepFM has a faster kernel without any.
        everything = set(features.stored(groups.read - groups.stepped)) | groups.sequences.keys()
        numbers = {
            features.names[name]
            for name, own in features.specs.items()
            if _gives_numbers(own) and not features.declared[name].message.has("autodis", "mlp")
        }
        spec["groups"] = {
            name: own
            for name, own in spec["groups"].items()
            if everything - set(own) - (numbers if name in ("fm", "cin") else set())
        }
    parts = {
        "groups": {name: own for name, own in spec.pop("groups", {}).items() if own},
        "sequences": groups.sequences,
        "number_embeddings": _number_embeddings(features),
        "selection": _selection(config),
    }
    return spec | {key: value for key, value in parts.items() if value}


def _gives_numbers(spec: Spec) -> bool:
    return not checked(spec).table_rows


def _stand_in(config: Message, model: Message | None, features: FeatureList, objectives: Objectives) -> Spec:
    known = "recmill does not have this model" if model else "It names no model"
    config.settle(*_BESIDE_THE_MODEL, "num_class")
    (model or config).drop(
        f"{known}. In its place, deepfm learns the first label from all features, and takes the mean of a sequence. "
        "Its groups, losses and metrics are not carried over."
    )
    features.finish(features.declared, ())
    spec = {
        "type": "deepfm",
        "embedding_dim": features.embedding_dim(),
        "label": next(iter(objectives.labels.values())),
    }
    return spec | ({"number_embeddings": numbers} if (numbers := _number_embeddings(features)) else {})


def _number_embeddings(features: FeatureList) -> list[Spec]:
    """Features that are embedded alike have one entry."""
    found: dict[str, Spec] = {}
    for name in (name for name, spec in features.specs.items() if features.stored([name]) and _gives_numbers(spec)):
        if (block := features.declared[name].message.one_of(("autodis", "mlp"))) is None:
            continue
        options: Spec = {"type": "mlp", "hidden": []}
        if block.name == "autodis":
            options = {
                "type": "autodis",
                "buckets": max(2, block.count("num_channels")),
                "temperature": block.number("temperature", 0.1),
                "skip": block.number("keep_prob", 0.8),
            }
        found.setdefault(str(options), options | {"features": []})["features"].append(features.names[name])
    return list(found.values())


def _selection(config: Message) -> Spec:
    if not config.has("variational_dropout"):
        return {}
    dropout = config.child("variational_dropout")
    dropout.usual(embedding_wise_variational_dropout=False)
    return {"penalty": penalty} if (penalty := dropout.number("regularization_lambda", 0.01)) else {}
