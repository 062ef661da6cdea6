"""Converts a TorchEasyRec retrieval model's sampler and `in_batch_negative` to `retrieval.negatives`."""

from statistics import median_high

from recmill.drafting.tzrec.message import Message
from recmill.drafting.tzrec.pipeline_text import Spec

_WEIGHTED_SAMPLERS = ("negative_sampler", "hard_negative_sampler")
SAMPLERS = (*_WEIGHTED_SAMPLERS, "negative_sampler_v2", "hard_negative_sampler_v2", "tdm_sampler")
_LEVELS_IN_A_LEAF = 4
"""How many bottom levels of TorchEasyRec's tree become one leaf, since a leaf in recmill holds several items."""
_CATALOGUE_REASON = (
    "The catalogue has the events' items, each with the columns of its last event. For items that have no events, "
    "join a table of them in source.joins."
)
_REASONS_FOR_UNUSED_FIELDS = dict.fromkeys(
    ("input_path", "item_input_path", "attr_fields", "attr_delimiter"), _CATALOGUE_REASON
) | {
    "user_input_path": "The users are those of the events.",
    "pos_edge_input_path": "Only the items that a user chose in the same batch are masked as negatives.",
    "num_eval_sample": "recmill evaluates against the whole catalogue.",
    "edge_input_path": "recmill builds its own tree, from the items' vectors.",
    "predict_edge_input_path": "recmill builds its own tree, from the items' vectors.",
    "remain_ratio": "Every level of the tree is trained.",
    "probability_type": "Every level of the tree is trained.",
}


def convert_negatives(model: Message, sampler: Message | None) -> Spec:
    """The `retrieval.negatives` section, which is empty for recmill's defaults."""
    in_batch = model.flag("in_batch_negative")
    sampled_count = sampler.integer("num_sample", 0) if sampler else 0
    if sampler:
        for name in filter(sampler.has, _REASONS_FOR_UNUSED_FIELDS):
            sampler.add_note(_REASONS_FOR_UNUSED_FIELDS[name], name)
    if not (in_batch or sampled_count):
        model.add_note(
            "Items are compared with recmill's default negatives: the batch's, and uniform ones, with log Q."
        )
        return {}
    spec: Spec = {"in_batch": in_batch, "uniform": sampled_count, "log_q": False}  # TorchEasyRec has no such correction
    if in_batch:
        model.add_note(
            "The items of all ranks are negatives. Each counts once, and a row's positive item is masked.",
            "in_batch_negative",
        )
    if sampler and sampled_count:
        sampler.add_note("All ranks share one draw of this many, which may have items of the batch.", "num_sample")
        if sampler.name in _WEIGHTED_SAMPLERS:
            sampler.add_note("Items are drawn uniformly, not by their weights. `popular` draws them by their events.")
    return spec


def hard_negatives(sampler: Message) -> Spec:
    """The `retrieval.negatives.hard` section, which is empty if recmill cannot read the sampler's edges."""
    name = "hard_neg_edge_input_path"
    count = sampler.integer("num_hard_sample")
    path = sampler.text(name)
    delimiter = sampler.text("field_delimiter", "\t")
    if path.startswith("odps://") or "," in path or not count:
        why = "recmill reads one path, and no ODPS table" if count else "num_hard_sample is 0"
        sampler.add_note(
            f"There are no hard negatives, as {why}. Name a file of them in retrieval.negatives.hard.", name
        )
        return {}
    sampler.add_note("All its edges count equally, whatever their weights.", name)
    # Its header, such as `userid:int64`, is then read as an edge between two ids that no event has.
    columns = [sampler.text("user_id_field"), sampler.text("item_id_field"), "edge_weight"]
    return {"path": path, "format": "csv", "delimiter": delimiter, "columns": columns, "count": count}


def tree_options(sampler: Message) -> Spec:
    """TDM's `depth` and `level_negatives`, from `layer_num_sample`: a count for each level, root first."""
    if not (counts := sampler.integers("layer_num_sample")[1:]):
        return {}
    depth = min(max(len(counts) - _LEVELS_IN_A_LEAF, 1), 22)
    negatives = max(median_high(counts), 1)
    sampler.add_note(
        f"The tree is binary and a leaf holds several items, so its depth is {depth}. Each level has the median "
        f"number of negatives, {negatives}.",
        "layer_num_sample",
    )
    return {"depth": depth, "level_negatives": negatives}
