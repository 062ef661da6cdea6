"""Converts one TorchEasyRec feature to one of recmill's, for each kind of feature and each `fg_mode`."""

from collections.abc import Callable

from features.columns.values import DEFAULT_SEPARATOR
from features.operators.base import Feature
from features.operators.registry import FEATURE_TYPES
from features.runtime.errors import RecmillError, excerpt
from recmill.drafting.tzrec.feature_configs.declaration import FEATURE_KINDS, DeclaredFeature
from recmill.drafting.tzrec.feature_configs.encodings import default_numbers, id_encoding, normalizer, vocab_file_path
from recmill.drafting.tzrec.feature_configs.formulas import as_sql
from recmill.drafting.tzrec.message import Message, Unsupported
from recmill.drafting.tzrec.pipeline_text import Spec

_FIELDS_APPLIED_BEFORE_ENCODING = (
    *(field for kind in FEATURE_KINDS.values() for field in kind.inputs),
    *("separator", "normalizer", "combiner", "method", "value_map", "value_separator", "kv_delimiter", "fill_missing"),
    *("need_discrete", "need_key", "show_pkey", "show_skey", "text_normalizer", "tokenizer_type", "sequence_fields"),
    *("operator_name", "operator_lib_file", "operator_params", "is_op_thread_safe"),
)


def parse_feature(spec: Spec) -> Feature:
    """Validates a converted feature. Raises Unsupported if recmill refuses it."""
    try:
        return FEATURE_TYPES[spec["type"]].parse(spec)
    except RecmillError as error:
        raise Unsupported(f"recmill refuses it: {error}") from None


def from_raw_columns(declared: DeclaredFeature, inputs: list[str]) -> Spec:
    """Converts a feature that recmill must compute (FG_DAG, FG_NORMAL). `inputs` are in a pipeline file's form."""
    feature = declared.message
    kind = declared.kind
    spec: Spec = {"type": kind.type, "input": inputs if len(inputs) > 1 else inputs[0]}
    if kind.type in _OPTIONS_BY_TYPE:
        spec |= _OPTIONS_BY_TYPE[kind.type](declared, inputs)
    if kind.type == "expr":
        del spec["input"]
    if (separator := feature.text("separator", DEFAULT_SEPARATOR)) != DEFAULT_SEPARATOR:
        spec["separator"] = separator
    if kind.type != "tokenize":
        spec |= id_encoding(feature)
    feature.mark_read("fg_encoded_default_value")
    discrete = _gives_ids(declared, spec)
    if feature.flag("need_discrete") and not discrete:
        spec["need_discrete"] = discrete = True
    if discrete and kind.type == "lookup":
        spec.pop("combiner", None)  # ids are not combined
    default = feature.text("default_value", kind.default) or ("0" if declared.is_sequence else "")
    if not discrete:
        spec |= normalizer(feature)
    return _with_default_and_width(declared, spec, discrete, "default_value", default)


def from_encoded_column(declared: DeclaredFeature, mode: str, separator: str) -> Spec:
    """Converts a feature that the data has precomputed, in a column of its name.

    With FG_NONE the column holds table row indices. With FG_BUCKETIZE it holds the values before bucketing.
    """
    feature = declared.message
    feature.mark_read(*_FIELDS_APPLIED_BEFORE_ENCODING)
    if declared.kind.type == "tokenize":
        encoding = {
            "num_buckets": parse_feature(
                {"type": "tokenize", "input": "x"} | _tokenize_options(declared, [])
            ).table_rows
        }
    elif mode == "FG_NONE":
        encoding = _rows_as_ids(feature)
    else:
        encoding = id_encoding(feature)
    discrete = _gives_ids(declared, encoding)
    spec: Spec = {"type": "id" if discrete else "raw", "input": declared.name} | encoding
    spec |= _id_options(declared, []) | (
        {"separator": separator} if discrete or feature.integer("value_dim", 1) != 1 else {}
    )
    if mode == "FG_NONE":
        feature.mark_read("default_value")
        default = feature.text("fg_encoded_default_value", "" if discrete else "0")
        if discrete and separator in default:
            feature.add_note(
                "recmill's default is a single id, so it takes the first of these.", "fg_encoded_default_value"
            )
            default = default.split(separator)[0]
        return _with_default_and_width(declared, spec, discrete, "fg_encoded_default_value", default)
    feature.mark_read("fg_encoded_default_value")
    return _with_default_and_width(
        declared, spec, discrete, "default_value", feature.text("default_value", declared.kind.default)
    )


def _rows_as_ids(feature: Message) -> Spec:
    """With FG_NONE the column holds table rows already, so only their count is carried over."""
    if feature.has("zch", "dynamicemb"):
        return id_encoding(feature)
    unknown_row = feature.integer("default_bucketize_value", 0)
    boundaries = feature.numbers("boundaries")  # each makes a row, even one that is repeated
    if boundaries or not (encoding := id_encoding(feature)):
        return {"num_buckets": len(boundaries) + 1} if boundaries else {}
    feature.notes.clear()  # they are about numbering the words, which is done already
    return {"num_buckets": max(parse_feature({"type": "id", "input": "x"} | encoding).table_rows or 0, unknown_row + 1)}


def _gives_ids(declared: DeclaredFeature, spec: Spec) -> bool:
    id_encodings = {"zch", "hash_bucket_size", "num_buckets", "vocab_list", "vocab_dict", "vocab_file"}
    return "boundaries" not in spec and (declared.kind.gives_ids or bool(id_encodings & spec.keys()))


def _with_default_and_width(
    declared: DeclaredFeature, spec: Spec, discrete: bool, default_field: str, default: str
) -> Spec:
    feature = declared.message
    feature.mark_read("fg_value_type")  # only a hint for speed
    if "hash_bucket_size" in spec:
        feature.add_note("recmill has another hash function, so different ids collide.", "hash_bucket_size")
    if discrete:
        first_only = declared.is_sequence or spec["type"] in ("lookup", "match")
        if feature.integer("value_dim", int(first_only)) and spec["type"] != "tokenize":
            feature.add_note("Where a cell or a step has several ids, recmill takes them all.", "value_dim")
        return spec | ({"default": default} if default else {})
    if (width := feature.integer("value_dim", 1)) > 1:
        if spec["type"] == "expr":
            raise Unsupported("an expression gives one number, not a vector.")
        spec["value_dim"] = width
    if not default:
        return spec | ({"default": None} if "boundaries" in spec else {})
    separator = "," if spec["type"] == "lookup" else spec.get("separator", DEFAULT_SEPARATOR)
    numbers = default_numbers(feature, default_field, default, separator)
    return spec | ({"default": numbers} if numbers else {})


def _id_options(declared: DeclaredFeature, inputs: list[str]) -> Spec:
    return {"weighted": True} if declared.message.flag("weighted") else {}


def _combiner(feature: Message) -> Spec:
    combiner = feature.text("combiner", "sum").lower()
    return {} if combiner in ("sum", "") else {"combiner": combiner}


def _note_dropped_prefixes(feature: Message, *flags: str) -> None:
    for name in filter(feature.flag, flags):
        feature.add_note(
            "The id is the value alone, without its key. For both, add a combo of the key and this feature.", name
        )


def _lookup_options(declared: DeclaredFeature, inputs: list[str]) -> Spec:
    feature = declared.message
    _note_dropped_prefixes(feature, "need_key")
    if feature.text("value_separator", ",") != "," and feature.integer("value_dim", 1) > 1:
        raise Unsupported("the numbers of a vector in a map must be separated by commas.")
    if feature.text("separator", DEFAULT_SEPARATOR) != DEFAULT_SEPARATOR:
        feature.add_note("recmill splits a map that is text at this separator too, and not only the keys.", "separator")
    return _combiner(feature)


def _match_options(declared: DeclaredFeature, inputs: list[str]) -> Spec:
    _note_dropped_prefixes(declared.message, "show_pkey", "show_skey")
    return {}


def _expr_options(declared: DeclaredFeature, inputs: list[str]) -> Spec:
    feature = declared.message
    variables = {name: reference for (_, name), reference in zip(declared.inputs, inputs, strict=True)}
    formula = _custom_formula(feature) if feature.name.endswith("custom_feature") else feature.text("expression")
    feature.add_note("A variable must be one number. A missing one, or a division by zero, can give the default.")
    return {"expr": as_sql(formula, variables)}


def _custom_formula(feature: Message) -> str:
    """Of the compiled operators, SeqExpr is a formula under another name."""
    operator = feature.text("operator_name")
    parameters = feature.child("operator_params")
    formulas = parameters.find_values("string_value")
    if (
        operator != "SeqExpr"
        or parameters.find_values("key") != ["formula"]
        or formulas in ([], ["spherical_distance"])
    ):
        raise Unsupported(f"{excerpt(operator)} is a compiled operator. Write it again with `type: python`.")
    feature.mark_read("operator_params", "operator_lib_file", "is_op_thread_safe")
    return formulas[0]


def _tokenize_options(declared: DeclaredFeature, inputs: list[str]) -> Spec:
    feature = declared.message
    # Any other name would be looked for on the Hugging Face Hub.
    if feature.text("tokenizer_type", "bpe") != "bpe" or not feature.text("vocab_file").endswith(".json"):
        raise Unsupported("recmill reads only a Hugging Face tokenizer, from a .json file.")
    if inputs:
        feature.add_note("A text gives at most max_length (512) tokens.")
    return {"tokenizer": str(vocab_file_path(feature))}


def _kv_dot_options(declared: DeclaredFeature, inputs: list[str]) -> Spec:
    if declared.message.find_values("kv_delimiter") not in ([], [":"]):
        raise Unsupported("in recmill, a colon stands between a key and its value.")
    declared.message.mark_read("kv_delimiter")
    return {}


def _combine_options(declared: DeclaredFeature, inputs: list[str]) -> Spec:
    values = {entry.text("key"): entry.number("value") for entry in declared.message.children("value_map")}
    return _combiner(declared.message) | ({"value_map": values} if values else {})


_OPTIONS_BY_TYPE: dict[str, Callable[[DeclaredFeature, list[str]], Spec]] = {
    "id": _id_options,
    "lookup": _lookup_options,
    "match": _match_options,
    "expr": _expr_options,
    "overlap": lambda declared, _: {"method": declared.message.text("method")},
    "tokenize": _tokenize_options,
    "kv_dot": _kv_dot_options,
    "combine": _combine_options,
}
