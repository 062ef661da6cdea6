"""TorchEasyRec's kinds of feature, and the name and the inputs that it gives a feature."""

from dataclasses import dataclass
from functools import cached_property

from features.runtime.errors import excerpt
from recmill.drafting.tzrec.message import Message


@dataclass(frozen=True)
class Kind:
    type: str
    inputs: tuple[str, ...] = ("expression",)
    """The fields that name its inputs."""
    default: str = "0"
    gives_ids: bool = False


KINDS = {
    "id_feature": Kind("id", default="", gives_ids=True),
    "raw_feature": Kind("raw"),
    "combo_feature": Kind("combo", default="", gives_ids=True),
    "lookup_feature": Kind("lookup", ("map", "key")),
    "match_feature": Kind("match", ("nested_map", "pkey", "skey")),
    "expr_feature": Kind("expr", ("variables",)),
    "overlap_feature": Kind("overlap", ("query", "title")),
    "tokenize_feature": Kind("tokenize", default="", gives_ids=True),
    "kv_dot_product": Kind("kv_dot", ("query", "document")),
    "bool_mask_feature": Kind("bool_mask", default="", gives_ids=True),
    "combine_feature": Kind("combine", default=""),
    "custom_feature": Kind("expr"),
}
SINGLE_INPUT = ("id", "raw", "tokenize", "combine")
SIDES = ("user", "item", "context", "feature", "const")


@dataclass(eq=False)
class Declared:
    """A feature as the configuration has it."""

    message: Message
    group: Message | None
    """Its `sequence_feature`, if it is in one."""

    @property
    def kind(self) -> Kind:
        return KINDS[self.message.name.removeprefix("sequence_")]

    @property
    def prefix(self) -> str:
        return f"{self.group.text('sequence_name')}__" if self.group else ""

    @cached_property
    def name(self) -> str:
        return self.prefix + self.message.text("feature_name")

    @property
    def is_sequence(self) -> bool:
        return self.group is not None or self.message.name.startswith("sequence_")

    @cached_property
    def inputs(self) -> list[tuple[str, str]]:
        """Each with its side. A match's `ALL` has none."""
        found = []
        for field in self.kind.inputs:
            for text in self.message.texts(field) or [self.message.text(field)]:
                side, _, name = text.partition(":")
                if text != "ALL" and not (side in SIDES and name):
                    raise self.message.error(
                        f'expected a side and a name, as "item:price", not {excerpt(text)}.', field
                    )
                found.append((side if name else "", name))
        return found

    def has_steps(self, side: str, name: str) -> bool:
        """Whether an input that is a column is a sequence, and not the same at every step."""
        if fields := self.message.texts("sequence_fields"):
            return self.is_sequence and name in fields
        return self.is_sequence and (side != "feature" if self.kind.type in SINGLE_INPUT else side == "item")

    def column(self, side: str, name: str) -> str:
        return self.prefix + name if self.has_steps(side, name) else name
