"""`train_config`, and what else concerns training, as the `train:` section."""

from features.runtime.errors import RecmillError
from features.runtime.sections import Section
from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.feature_configs.feature_list import FeatureList
from recmill.drafting.tzrec.message import Message
from trainer.config.sections.optimizers import DenseOptimizer, Schedule, SparseOptimizer

_SHARDING = {"data_parallel": "replicated"} | {name: name for name in ("table_wise", "row_wise", "column_wise")}
_KERNELS = {"fused": "fused", "fused_uvm_caching": "uvm_cached"}
_PERIODS = {
    "exponential_decay_learning_rate": "decay_size",
    "cosine_annealing_learning_rate": "T_max",
    "cosine_annealing_warm_restarts_learning_rate": "T_0",
}


def convert_training(train: Message, data: Message, features: FeatureList) -> Spec:
    data.note(
        "It is the batch of each rank, and recmill's is over all ranks: multiply it by their number.", "batch_size"
    )
    spec: Spec = {
        "batch_size": data.count("batch_size", 1024),
        "epochs": train.count("num_epochs", 0) or 1,
        "shuffle": data.flag("shuffle"),
        "embedding_l2": 0,  # TorchEasyRec has no such penalty
    }
    data.usual(drop_remainder=False)
    for key, kind in (("sparse_optimizer", SparseOptimizer), ("dense_optimizer", DenseOptimizer)):
        spec |= {key: own} if train.has(key) and (own := _optimizer(train.child(key), kind)) else {}
    if (steps := train.count("gradient_accumulation_steps", 1)) > 1:
        spec["accumulate"] = steps
    if precision := train.text("mixed_precision", "").lower():
        spec["precision"] = precision
    if train.has("global_embedding_constraints"):
        spec |= _choice(train.child("global_embedding_constraints"), "sharding_types", "sharding", _SHARDING)
    kept = {"every_steps": train.count("save_checkpoints_steps", 0), "keep_last": train.count("keep_checkpoint_max", 0)}
    checkpoint = {key: value for key, value in kept.items() if value}
    return spec | _clipping(train) | _tables(features) | ({"checkpoint": checkpoint} if checkpoint else {})


def _accepted(kind: type[Section], spec: Spec, block: Message, instead: str) -> Spec:
    try:
        kind.parse(spec)
    except RecmillError as error:
        block.drop(f"{instead}, as recmill refuses this: {error}")
        return {}
    return spec


def _optimizer(holder: Message, kind: type[Section]) -> Spec:
    blocks = [each.name for each in holder.fields if isinstance(each, Message)]
    if (block := holder.one_of([name for name in blocks if name.endswith("_optimizer")])) is None:
        holder.drop("It names no optimizer, so recmill's default is used.")
        return {}
    spec: Spec = {"type": block.name.removesuffix("_optimizer"), "lr": block.number("lr", 0.002)}
    block.usual(beta1=0.9, beta2=0.999, gradient_clipping=False)
    if kind is SparseOptimizer:
        block.usual(weight_decay=0, momentum=0.9, initial_accumulator_value=0)
        if spec["type"] not in ("sgd", "adagrad", "rowwise_adagrad"):
            block.note("recmill has this optimizer for tables only on a GPU.")
    else:
        block.usual(amsgrad=False, nesterov=False, dampening=0)
        block.settle("fused")  # only a choice of kernel
        if spec["type"] == "adadelta" and block.number("rho", 0.95) != 0.9:
            block.note("recmill's rho is 0.9.", "rho")
        momentum = block.number("momentum", 0.9 if spec["type"] == "sgd" else 0)
        given = {"weight_decay": block.number("weight_decay", 0), "momentum": momentum}
        spec |= {key: value for key, value in given.items() if value}
    spec = _accepted(kind, spec, block, "The default optimizer is used")
    rates = holder.one_of([name for name in blocks if name.endswith("_learning_rate")])
    if rates and rates.name != "constant_learning_rate":
        schedule = _schedule(rates, spec["lr"] if spec else 0)
        spec |= {"schedule": schedule} if schedule else {}
    return spec


def _schedule(rates: Message, full_rate: float) -> Spec:
    if rates.name not in _PERIODS or rates.flag("by_epoch") or not full_rate:
        rates.drop("The rate stays constant: recmill has step, exponential and cosine schedules, which count steps.")
        return {}
    spec: Spec = {"type": "cosine", "steps": rates.count(_PERIODS[rates.name])}
    if rates.name.startswith("exponential"):
        kind = "step" if rates.flag("staircase", True) else "exponential"
        spec |= {"type": kind, "factor": rates.number("decay_factor", 0.95)}
    elif "restarts" in rates.name:
        spec |= {"restarts": True, "growth": rates.count("T_mult", 1)}
    rates.usual(warmup_learning_rate=0)
    floor = float(f"{rates.number('min_learning_rate', 0) / full_rate:.12g}")
    spec |= {key: own for key, own in (("warmup_steps", rates.count("warmup_size", 0)), ("floor", floor)) if own}
    return _accepted(Schedule, spec, rates, "The rate stays constant")


def _clipping(train: Message) -> Spec:
    clipping = train.child("grad_clipping")
    kind = clipping.text("clipping_type", "none")
    if kind == "none":
        train.settle("grad_clipping")
    elif kind != "norm" or clipping.number("norm_type", 2) != 2:
        clipping.drop("recmill clips only by the L2 norm.")
    else:
        clipping.settle("enable_global_grad_clip")
        clipping.note("recmill's norm is over all ranks, and takes in the gradients of the pooled embeddings.")
        return {"clip_norm": clipping.number("max_gradient", 1)}
    return {}


def _choice(constraints: Message, name: str, key: str, known: dict[str, str]) -> Spec:
    given = constraints.texts(name)
    if len(given) == 1 and given[0] in known:
        return {key: known[given[0]]}
    if given:
        constraints.note(f"recmill takes just one, of {', '.join(known)}. Its default is used.", name)
    return {}


def _tables(features: FeatureList) -> Spec:
    tables: dict[str, Spec] = {}
    halves: dict[Message, bool] = {}
    for name in features.with_tables():
        feature = features.declared[name].message
        own, constraints = Spec(), feature.child("embedding_constraints")
        own |= {} if feature.flag("trainable", True) else {"frozen": True}
        own |= _choice(constraints, "sharding_types", "sharding", _SHARDING)
        own |= _choice(constraints, "compute_kernels", "kernel", _KERNELS)
        tables.setdefault(features.specs[name].get("embedding_name", features.names[name]), {}).update(own)
        halves[feature] = feature.text("data_type", "FP32") == "FP16"
    half = all(halves.values())
    for feature in (feature for feature, own in halves.items() if own and not half):
        feature.note("All tables have one precision. Here it is fp32.", "data_type")
    tables = {name: own for name, own in tables.items() if own}
    return ({"table_precision": "fp16"} if half else {}) | ({"tables": tables} if tables else {})
