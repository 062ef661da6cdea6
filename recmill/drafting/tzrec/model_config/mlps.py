"""Converts MLPs. TorchEasyRec gives each MLP its own activation, norm and dropout; a recmill model has one of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from recmill.drafting.tzrec.message import Message
from recmill.drafting.tzrec.pipeline_text import Spec

_ACTIVATIONS = {"nn.ReLU": "relu", "nn.PReLU": "prelu", "Dice": "dice", "nn.GELU": "gelu", "nn.SiLU": "silu"}
_ACTIVATIONS |= {"nn.Tanh": "tanh"}
_DEFAULT_SETTINGS: Spec = {"activation": "relu", "norm": "none", "dropout": 0}


def commonest_setting(key: str, blocks: Sequence[Message], value_of: Callable[[Message], Any]) -> Spec:
    """Returns `{key: value}` with the blocks' commonest value, the first on a tie. Blocks that differ get a note."""
    values = [value_of(block) for block in blocks]
    if not values:
        return {}
    chosen = max(values, key=values.count)
    for block, value in zip(blocks, values, strict=True):
        if value != chosen:
            block.add_note(f"A model has one `{key}` for all its parts. Here it is {chosen}.")
    return {key: chosen}


@dataclass
class MlpConverter:
    """Reads a model's MLPs one by one, and remembers their settings to choose shared ones at the end."""

    settings_by_mlp: dict[Message, Spec] = field(default_factory=dict)

    def sizes(self, parent: Message, name: str = "", prefix: str = "") -> list[int]:
        """The layer sizes of the MLP `name`, or none if it is absent. Without a name, `parent` is the MLP."""
        if name and not parent.has(name):
            return []
        mlp = parent.child(name) if name else parent
        mlp.accept_defaults(bias=True)
        activation = mlp.text(f"{prefix}activation", "nn.ReLU")
        ratios = mlp.numbers(f"{prefix}dropout_ratio") or [0]
        if activation not in _ACTIVATIONS:
            mlp.add_note("recmill does not have this activation.", f"{prefix}activation")
        if len(set(ratios)) > 1:
            mlp.add_note("All layers have the same dropout.", f"{prefix}dropout_ratio")
        norm = "batch" if mlp.flag("use_bn") else "layer" if mlp.flag("use_ln") else "none"
        self.settings_by_mlp[mlp] = {
            "activation": _ACTIVATIONS.get(activation, "relu"),
            "norm": norm,
            "dropout": ratios[0],
        }
        return mlp.integers(f"{prefix}hidden_units")

    def shared_settings(self) -> Spec:
        """The commonest activation, norm and dropout of the MLPs read so far, unless they are the defaults."""
        spec: Spec = {}
        for key in _DEFAULT_SETTINGS:
            value_by_mlp = {mlp: settings[key] for mlp, settings in self.settings_by_mlp.items()}
            spec |= commonest_setting(key, list(value_by_mlp), value_by_mlp.get)
        return {key: value for key, value in spec.items() if value != _DEFAULT_SETTINGS[key]}
