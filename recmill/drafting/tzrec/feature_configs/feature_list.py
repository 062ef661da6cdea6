"""All of a configuration's features: their names in recmill, which feeds which, and which share a table."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from features.columns.column import MAX_CELL_VALUES
from features.operators.base import FEATURE_PREFIX
from features.runtime.errors import did_you_mean, excerpt
from recmill.drafting.tzrec.feature_configs.declaration import KINDS, Declared
from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.feature_configs.operators import checked, from_own_column, from_raw_columns
from recmill.drafting.tzrec.message import Message, NotCarried

MODES = ("FG_NONE", "FG_NORMAL", "FG_DAG", "FG_BUCKETIZE")
_WAYS = ("hash_bucket_size", "num_buckets", "vocab_list", "vocab_dict", "vocab_file", "default_bucketize_value")
_OF_EMBEDDINGS = ("embedding_dim", "autodis", "mlp", "init_fn", "trainable", "data_type", "embedding_constraints")


def fresh_name(wanted: str, taken: Collection[str], suffix: str = "_x") -> str:
    """Letters, digits and single underscores, and unlike every name in `taken`, whatever its case."""
    name, lowered = re.sub(r"_*\W[\W_]*|__+", "_", wanted) or "x", {each.lower() for each in (*taken, "dt")}
    while name.lower() in lowered:
        name = name.rstrip("_") + suffix
    return name


def _mode(data: Message) -> str:
    mode, threads = data.word("fg_mode", MODES, "FG_NONE"), data.count("fg_threads", 1)
    if data.has("fg_encoded"):  # the older field wins
        return "FG_NONE" if data.flag("fg_encoded") else "FG_DAG" if threads else "FG_NORMAL"
    return mode


class FeatureList:
    """Methods take TorchEasyRec's names, and give recmill's."""

    def __init__(self, config: Message, taken: Collection[str]) -> None:
        """`taken` has the names of the labels and the kept columns."""
        self.config, data = config, config.child("data_config")
        self.mode, self.separator = _mode(data), data.text("fg_encoded_multival_sep", "\x03")
        self.encoded = self.mode in ("FG_NONE", "FG_BUCKETIZE")
        self.declared: dict[str, Declared] = {}
        self.of_unknown_kinds: set[str] = set()
        for entry in config.children("feature_configs"):
            self._declare(entry, None)
        self.specs: dict[str, Spec] = {}
        self.key_columns = {name: own for name, own in self._key_columns() if own not in taken}
        self.names = self._names({*taken, *self.key_columns.values()})
        self._tried: set[str] = set()
        for name in self.declared:
            self._convert(name, ())
        self.specs = {name: self.specs[name] for name in self.declared if name in self.specs}

    def stored(self, names: Collection[str]) -> list[str]:
        """Those that were carried over, and that a model can read."""
        return [self.names[name] for name in names if name in self.specs and not self.specs[name].get("stub_type")]

    def with_tables(self) -> list[str]:
        """By TorchEasyRec's names."""
        return [name for name, spec in self.specs.items() if self.stored([name]) and checked(spec).table_rows]

    def key(self, name: str) -> str | None:
        """What recmill can group rows by, in the place of this feature."""
        spec = self.specs.get(name, {})
        exact = {"zch", "num_buckets"} & spec.keys() and not {"stub_type", "sequence"} & spec.keys()
        return self.key_columns.get(name) or (self.names[name] if exact else None)

    def columns(self, name: str) -> set[str]:
        """Those that it reads, also through other features."""
        own = self.declared[name]
        feeders = (
            [] if self.encoded else [self._feeder(own, each) for side, each in own.inputs if self._is_feature(side)]
        )
        return set(self._columns(own)).union(*map(self.columns, feeders))

    def give_zch(self, name: str, sharing: Collection[str], why: str) -> None:
        """Also to those of `sharing` that make ids as it does, so that they can still share its table."""
        if "zch" in (spec := self.specs[name]):
            return
        way, size = _way(spec), max(-(-(checked(spec).table_rows or 0) * 5 // 4), 16)
        for each in [
            each for each in sharing if checked(self.specs[each]).table_rows and _way(self.specs[each]) == way
        ]:
            feature, kept = self.declared[each].message, {k: v for k, v in self.specs[each].items() if k not in _WAYS}
            self.specs[each] = kept | {"zch": {"size": size}}
            feature.notes[:] = [note for note in feature.notes if not note.place.endswith(_WAYS)]
            feature.note(f"{why}, so this has one of {size:,} rows, which admits ids daily and fills to 80%.")

    def finish(self, read: Collection[str], stepped: Collection[str]) -> None:
        """`read` has the features that the model reads, and `stepped` those that it reads step by step."""
        tables: dict[str, str] = {}
        for name, spec in self.specs.items():
            feature = self.declared[name].message
            if name not in read and not spec.get("stub_type"):
                spec["stub_type"] = True
                feature.note("The model does not read it, so it is a stub, which is not stored.")
            if spec.get("stub_type") or not checked(spec).table_rows:
                feature.settle("embedding_name", "pooling", *(_OF_EMBEDDINGS if spec.get("stub_type") else ()))
                continue
            # A sequence that no encoder reads is left to recmill's mean.
            pooling = feature.text("pooling", "sum").lower()
            spec |= {"pooling": pooling} if pooling != "sum" or name in stepped else {}
            owner = tables.setdefault(feature.text("embedding_name", "") or f"{name}_emb", name)
            if owner != name and _way(spec) == _way(self.specs[owner]):
                spec["embedding_name"] = self.names[owner]
            elif owner != name:
                feature.note(f"It has its own table, as it does not make ids as {owner} does.", "embedding_name")

    def embedding_dim(self) -> int:
        read = [self.declared[name].message for name in self.specs if self.stored([name])]
        embedded = [each for each in read if each.has("embedding_dim")]
        commonest = Counter(each.count("embedding_dim") for each in embedded).most_common(1)
        dim = min(-(-commonest[0][0] // 4) * 4, 1024) if commonest and commonest[0][0] else 16
        for feature in (each for each in embedded if each.count("embedding_dim") != dim):
            feature.note(f"A model has one embedding_dim, a multiple of 4. Here it is {dim}.", "embedding_dim")
        return dim

    def _declare(self, entry: Message, group: Message | None) -> None:
        if (block := entry.one_of()) is None:
            raise entry.error("it holds no feature.")
        own = Declared(block, group)
        if block.name == "sequence_feature" and not group:
            for inner in block.children("features"):
                self._declare(inner, block)
        elif block.name.removeprefix("sequence_") not in KINDS:
            self.of_unknown_kinds.update(own.prefix + name for name in block.peek("feature_name"))
            block.drop(
                f"Left out: recmill does not know this kind of feature. {did_you_mean(block.name, KINDS, 'kinds')}"
            )
        elif self.declared.setdefault(own.name, own) is not own:
            raise block.error(f"there is a feature {excerpt(own.name)} already.")

    def _key_columns(self) -> Iterator[tuple[str, str]]:
        """Ids that share a hashed row would count as one group or session, so their column is kept instead."""
        grouped = self.config.peek("feature_names")
        for name in dict.fromkeys(self.config.peek("grouping_key") + self.config.peek("session_name")):
            own = self.declared.get(name)
            if own and own.kind.type == "id" and not own.is_sequence:
                exact = own.message.has("zch", "dynamicemb", "num_buckets") or self.mode == "FG_NONE"
                columns = self._columns(own)
                if not (exact and name in grouped) and len(columns) == 1 and "__" not in columns[0]:
                    yield name, columns[0]

    def _is_feature(self, side: str) -> bool:
        return side == "feature" and self.mode == "FG_DAG"

    def _columns(self, own: Declared) -> list[str]:
        if self.encoded:
            return [own.name]
        return [own.column(side, name) for side, name in own.inputs if not self._is_feature(side)]

    def _names(self, taken: set[str]) -> dict[str, str]:
        """In recmill, an input that has a feature's name means that feature, unless it reads that column itself."""
        columns = {column for own in self.declared.values() for column in self._columns(own)}
        names: dict[str, str] = {}
        # Those that need no cleaning choose first, so that they keep their names.
        for name in sorted(self.declared, key=lambda each: fresh_name(each, ()) != each):
            own = self.declared[name]
            clashing = (columns - set(self._columns(own))) & {name, fresh_name(name, ())}
            names[name] = fresh_name(name, {*taken, *names.values(), *clashing}, "_feature")
        return names

    def _convert(self, name: str, waiting: tuple[str, ...]) -> None:
        own = self.declared[name]
        if name in waiting:
            raise own.message.error(f"features feed each other in a circle: {' -> '.join((*waiting, name))}.")
        if name in self._tried:
            return
        try:
            self.specs[name] = self._spec(own, (*waiting, name))
        except NotCarried as reason:
            own.message.drop(f"Left out: {reason}")
        self._tried.add(name)

    def _spec(self, own: Declared, waiting: tuple[str, ...]) -> Spec:
        feature, stub = own.message, own.message.flag("stub_type")
        if self.encoded and stub:
            raise NotCarried("it only feeds other features, and the data has those already.")
        if self.encoded:
            inputs, spec = [(own.name, True)], from_own_column(own, self.mode, self.separator)
        else:
            inputs = [self._input(own, side, name, waiting) for side, name in own.inputs]
            spec = from_raw_columns(own, [reference for reference, _ in inputs])
        spec |= {"stub_type": True} if stub else {}
        if own.is_sequence:
            used = checked(spec | {"stub_type": True}).inputs
            spec["sequence"] = self._sequence(
                own, {reference: steps for reference, steps in inputs if reference in used}
            )
        checked(spec)
        if self.names[own.name] not in (own.name, own.name.replace("__", "_")):
            feature.note(f"It is named {self.names[own.name]}, as recmill cannot use this name.", "feature_name")
        return spec

    def _input(self, own: Declared, side: str, name: str, waiting: tuple[str, ...]) -> tuple[str, bool]:
        """As a pipeline file names it, and whether it has steps."""
        if side in ("", "const"):
            raise NotCarried("recmill has no constant inputs." if side else "recmill's match has no ALL.")
        if not self._is_feature(side):
            return own.column(side, name), own.has_steps(side, name)
        feeder = self._feeder(own, name)
        if feeder not in self.declared:
            raise own.message.error(
                f"there is no feature {excerpt(name)}. {did_you_mean(name, self.declared, 'features')}"
            )
        self._convert(feeder, waiting)
        if feeder not in self.specs:
            raise NotCarried(f"it reads {feeder}, which is left out.")
        if (fed := checked(self.specs[feeder])).encodes_ids and not fed.num_buckets:
            own.message.note(f"It gets the ids of {feeder} as text, and not their rows in its table.")
        return FEATURE_PREFIX + self.names[feeder], self.declared[feeder].is_sequence

    def _feeder(self, own: Declared, name: str) -> str:
        return own.prefix + name if own.prefix + name in self.declared.keys() - {own.name} else name

    def _sequence(self, own: Declared, inputs: dict[str, bool]) -> Spec:
        holder, fields = own.group or own.message, [reference for reference, steps in inputs.items() if steps]
        if not fields:
            raise NotCarried("none of its inputs is a sequence. Name those that are in sequence_fields.")
        length = min(holder.count("sequence_length", 0), MAX_CELL_VALUES)
        if not length or length != holder.count("sequence_length", 0):
            holder.note(f"The first {length or 50:,} steps are kept.", "sequence_length")
        if not self.encoded:
            holder.note("An empty sequence has no steps, where TorchEasyRec gives it one with the default.")
        spec: Spec = {"length": length or 50, "delimiter": holder.text("sequence_delim", ";")}
        spec |= {"fields": fields} if len(fields) < len(inputs) else {}
        return spec | ({"group": own.group.text("sequence_name")} if own.group else {})


def _way(spec: Spec) -> Spec:
    return checked(spec).shared_options() | {"default": None, "vocab_file": None}
