"""One TorchEasyRec feature as one of recmill's, for each kind of feature and each `fg_mode`."""

from collections.abc import Callable

from features.columns.values import DEFAULT_SEPARATOR
from features.operators.base import Feature
from features.operators.registry import FEATURE_TYPES
from features.runtime.errors import RecmillError, excerpt
from recmill.drafting.tzrec.feature_configs.declaration import KINDS, Declared
from recmill.drafting.tzrec.feature_configs.encodings import Spec, asset, default_numbers, normalizer, way_to_ids
from recmill.drafting.tzrec.feature_configs.formulas import as_sql
from recmill.drafting.tzrec.message import Message, NotCarried

_APPLIED_ALREADY = (
    *(field for kind in KINDS.values() for field in kind.inputs),
    *("separator", "normalizer", "combiner", "method", "value_map", "value_separator", "kv_delimiter", "fill_missing"),
    *("need_discrete", "need_key", "show_pkey", "show_skey", "text_normalizer", "tokenizer_type", "sequence_fields"),
    *("operator_name", "operator_lib_file", "operator_params", "is_op_thread_safe"),
)


def checked(spec: Spec) -> Feature:
    try:
        return FEATURE_TYPES[spec["type"]].parse(spec)
    except RecmillError as error:
        raise NotCarried(f"recmill refuses it: {error}") from None


def from_raw_columns(declared: Declared, inputs: list[str]) -> Spec:
    """FG_DAG and FG_NORMAL: recmill computes the feature. `inputs` are as a pipeline file names them."""
    feature, kind = declared.message, declared.kind
    spec: Spec = {"type": kind.type, "input": inputs if inputs[1:] else inputs[0]}
    spec |= _OWN_OPTIONS.get(kind.type, lambda *_: {})(declared, inputs)
    if kind.type == "expr":
        del spec["input"]
    if (separator := feature.text("separator", DEFAULT_SEPARATOR)) != DEFAULT_SEPARATOR:
        spec["separator"] = separator
    spec |= {} if kind.type == "tokenize" else way_to_ids(feature)
    feature.settle("fg_encoded_default_value")
    discrete = _gives_ids(declared, spec)
    if feature.flag("need_discrete") and not discrete:
        spec["need_discrete"] = discrete = True
    if discrete and kind.type == "lookup":
        spec.pop("combiner", None)  # ids are not combined
    default = feature.text("default_value", kind.default) or "0" * declared.is_sequence
    spec |= {} if discrete else normalizer(feature)
    return _completed(declared, spec, discrete, "default_value", default)


def from_own_column(declared: Declared, mode: str, separator: str) -> Spec:
    """FG_NONE and FG_BUCKETIZE: a column of the feature's name has its rows, or its values before any buckets."""
    feature = declared.message
    feature.settle(*_APPLIED_ALREADY)
    if declared.kind.type == "tokenize":
        way = {"num_buckets": checked({"type": "tokenize", "input": "x"} | _tokenize(declared, [])).table_rows}
    elif mode == "FG_NONE":
        way = _rows_as_ids(feature)
    else:
        way = way_to_ids(feature)
    discrete = _gives_ids(declared, way)
    spec: Spec = {"type": "id" if discrete else "raw", "input": declared.name} | way
    spec |= _id(declared, []) | ({"separator": separator} if discrete or feature.count("value_dim", 1) != 1 else {})
    if mode == "FG_NONE":
        feature.settle("default_value")
        default = feature.text("fg_encoded_default_value", "" if discrete else "0")
        if discrete and separator in default:
            feature.note("A default is one id: the first of these.", "fg_encoded_default_value")
            default = default.split(separator)[0]
        return _completed(declared, spec, discrete, "fg_encoded_default_value", default)
    feature.settle("fg_encoded_default_value")
    return _completed(declared, spec, discrete, "default_value", feature.text("default_value", declared.kind.default))


def _rows_as_ids(feature: Message) -> Spec:
    if feature.has("zch", "dynamicemb"):
        return way_to_ids(feature)
    unknown_row = feature.count("default_bucketize_value", 0)
    boundaries = feature.numbers("boundaries")  # each makes a row, even one that is repeated
    if boundaries or not (way := way_to_ids(feature)):
        return {"num_buckets": len(boundaries) + 1} if boundaries else {}
    feature.notes.clear()  # they are about numbering the words, which is done already
    return {"num_buckets": max(checked({"type": "id", "input": "x"} | way).table_rows or 0, unknown_row + 1)}


def _gives_ids(declared: Declared, spec: Spec) -> bool:
    ways = {"zch", "hash_bucket_size", "num_buckets", "vocab_list", "vocab_dict", "vocab_file"}
    return "boundaries" not in spec and (declared.kind.gives_ids or bool(ways & spec.keys()))


def _completed(declared: Declared, spec: Spec, discrete: bool, default_field: str, default: str) -> Spec:
    feature = declared.message
    feature.settle("fg_value_type")  # only a hint for speed
    if "hash_bucket_size" in spec:
        feature.note("recmill has another hash function, so other ids collide.", "hash_bucket_size")
    if discrete:
        first_only = declared.is_sequence or spec["type"] in ("lookup", "match")
        if feature.count("value_dim", int(first_only)) and spec["type"] != "tokenize":
            feature.note("Where a cell or a step has several ids, recmill takes them all.", "value_dim")
        return spec | ({"default": default} if default else {})
    if (width := feature.count("value_dim", 1)) > 1:
        if spec["type"] == "expr":
            raise NotCarried("an expression gives one number, not a vector.")
        spec["value_dim"] = width
    if not default:
        return spec | ({"default": None} if "boundaries" in spec else {})
    separator = "," if spec["type"] == "lookup" else spec.get("separator", DEFAULT_SEPARATOR)
    numbers = default_numbers(feature, default_field, default, separator)
    return spec | ({"default": numbers} if numbers else {})


def _id(declared: Declared, inputs: list[str]) -> Spec:
    return {"weighted": True} if declared.message.flag("weighted") else {}


def _combiner(feature: Message) -> Spec:
    combiner = feature.text("combiner", "sum").lower()
    return {} if combiner in ("sum", "") else {"combiner": combiner}


def _without_prefixes(feature: Message, *flags: str) -> None:
    for name in filter(feature.flag, flags):
        feature.note("The id is the value alone, without its key. A combo of the key and this has both.", name)


def _lookup(declared: Declared, inputs: list[str]) -> Spec:
    feature = declared.message
    _without_prefixes(feature, "need_key")
    if feature.text("value_separator", ",") != "," and feature.count("value_dim", 1) > 1:
        raise NotCarried("the numbers of a vector in a map must be separated by commas.")
    if feature.text("separator", DEFAULT_SEPARATOR) != DEFAULT_SEPARATOR:
        feature.note("recmill cuts a map that is text at this separator too, and not only the keys.", "separator")
    return _combiner(feature)


def _match(declared: Declared, inputs: list[str]) -> Spec:
    _without_prefixes(declared.message, "show_pkey", "show_skey")
    return {}


def _expr(declared: Declared, inputs: list[str]) -> Spec:
    feature = declared.message
    variables = {name: reference for (_, name), reference in zip(declared.inputs, inputs, strict=True)}
    formula = _custom_formula(feature) if feature.name.endswith("custom_feature") else feature.text("expression")
    feature.note("A variable must be one number. A missing one, or a division by zero, can give the default.")
    return {"expr": as_sql(formula, variables)}


def _custom_formula(feature: Message) -> str:
    """Of the compiled operators, SeqExpr is a formula under another name."""
    operator, parameters = feature.text("operator_name"), feature.child("operator_params")
    formulas = parameters.peek("string_value")
    if operator != "SeqExpr" or parameters.peek("key") != ["formula"] or formulas in ([], ["spherical_distance"]):
        raise NotCarried(f"{excerpt(operator)} is a compiled operator. Write it again with `type: python`.")
    feature.settle("operator_params", "operator_lib_file", "is_op_thread_safe")
    return formulas[0]


def _tokenize(declared: Declared, inputs: list[str]) -> Spec:
    feature = declared.message
    # Any other name would be looked for on the Hugging Face Hub.
    if feature.text("tokenizer_type", "bpe") != "bpe" or not feature.text("vocab_file").endswith(".json"):
        raise NotCarried("recmill reads only a Hugging Face tokenizer, from a .json file.")
    if inputs:
        feature.note("A text gives at most max_length (512) tokens.")
    return {"tokenizer": str(asset(feature))}


def _kv_dot(declared: Declared, inputs: list[str]) -> Spec:
    if declared.message.peek("kv_delimiter") not in ([], [":"]):
        raise NotCarried("in recmill, a colon stands between a key and its value.")
    declared.message.settle("kv_delimiter")
    return {}


def _combine(declared: Declared, inputs: list[str]) -> Spec:
    values = {entry.text("key"): entry.number("value") for entry in declared.message.children("value_map")}
    return _combiner(declared.message) | ({"value_map": values} if values else {})


_OWN_OPTIONS: dict[str, Callable[[Declared, list[str]], Spec]] = {
    "id": _id,
    "lookup": _lookup,
    "match": _match,
    "expr": _expr,
    "overlap": lambda declared, _: {"method": declared.message.text("method")},
    "tokenize": _tokenize,
    "kv_dot": _kv_dot,
    "combine": _combine,
}
