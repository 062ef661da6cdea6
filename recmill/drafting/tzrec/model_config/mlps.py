"""TorchEasyRec gives each MLP its own settings, and each tower its own sizes. A recmill model has one of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.message import Message

_ACTIVATIONS = {"nn.ReLU": "relu", "nn.PReLU": "prelu", "Dice": "dice", "nn.GELU": "gelu", "nn.SiLU": "silu"}
_ACTIVATIONS |= {"nn.Tanh": "tanh"}
_USUAL: Spec = {"activation": "relu", "norm": "none", "dropout": 0}


def one_for_all(key: str, blocks: Sequence[Message], value_of: Callable[[Message], Any]) -> Spec:
    """The commonest value, or the first of those. A block that has another gets a note."""
    values = [value_of(block) for block in blocks]
    if not values:
        return {}
    chosen = max(values, key=values.count)
    for block in (block for block, value in zip(blocks, values, strict=True) if value != chosen):
        block.note(f"A model has one `{key}` for all its parts. Here it is {chosen}.")
    return {key: chosen}


@dataclass
class Layers:
    styles: dict[Message, Spec] = field(default_factory=dict)

    def of(self, holder: Message, name: str = "", prefix: str = "") -> list[int]:
        """The sizes of an MLP, and none if it is absent. Without a name, its fields are the holder's own."""
        if name and not holder.has(name):
            return []
        mlp = holder.child(name) if name else holder
        mlp.usual(bias=True)
        activation, ratios = mlp.text(f"{prefix}activation", "nn.ReLU"), mlp.numbers(f"{prefix}dropout_ratio") or [0]
        if activation not in _ACTIVATIONS:
            mlp.note("recmill does not have this activation.", f"{prefix}activation")
        if len(set(ratios)) > 1:
            mlp.note("All layers have the same dropout.", f"{prefix}dropout_ratio")
        norm = "batch" if mlp.flag("use_bn") else "layer" if mlp.flag("use_ln") else "none"
        self.styles[mlp] = {"activation": _ACTIVATIONS.get(activation, "relu"), "norm": norm, "dropout": ratios[0]}
        return mlp.counts(f"{prefix}hidden_units")

    def style(self) -> Spec:
        spec: Spec = {}
        for key in _USUAL:
            spec |= one_for_all(key, list(self.styles), {mlp: own[key] for mlp, own in self.styles.items()}.get)
        return {key: value for key, value in spec.items() if value != _USUAL[key]}
