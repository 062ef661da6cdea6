"""The pages of the feature types and of the model types. Each type has a heading, whose anchor is its name."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from docgen.inventory import Variant, feature_types, model_types
from docgen.keys import Key, keys_of
from docgen.pages.key_list import KeyList
from docgen.pages.markdown import anchor, blocks, first_sentence, introduction, series, table
from docgen.pages.values import yaml_value
from features.operators.base import Feature
from trainer.families.registry import family_of

_MIN_TYPES_SHARING = 3
"""A key that this many types inherit is described once, at the end of the page."""


def feature_types_page() -> str:
    common_keys = keys_of(Feature)

    def common_keys_note(variant: Variant) -> str:
        names = {key.name for key in variant.keys}
        if names >= {key.name for key in common_keys}:
            return ""
        taken = series(f"`{key.name}`" for key in common_keys if key.name in names)
        return f"Of the [common keys](pipeline/features.md), it takes only {taken}."

    return _page("feature-types", feature_types(), common_keys, common_keys_note)


def model_types_page() -> str:
    return _page("model-types", model_types(), (), _changed_defaults)


def _changed_defaults(variant: Variant) -> str:
    family = family_of(variant.name)
    defaults = {f"train.{name}": value for name, value in family.train_defaults.items()}
    defaults |= {f"retrieval.negatives.{name}": value for name, value in family.negatives_defaults.items()}
    if encoder := family.default_encoders.get(variant.name):
        defaults["model.encoder"] = encoder
    if not defaults:
        return ""
    changes = series(f"`{path}: {yaml_value(value)}`" for path, value in defaults.items())
    return f"With this type, these defaults apply in place of the usual ones: {changes}."


def _page(name: str, variants: list[Variant], common_keys: tuple[Key, ...], note: Callable[[Variant], str]) -> str:
    type_keys = {variant.name: [key for key in variant.keys if key not in common_keys] for variant in variants}
    types_by_key: dict[tuple[type | None, str], list[str]] = defaultdict(list)
    for type_name, keys in type_keys.items():
        for key in keys:
            types_by_key[key.owner, key.name].append(type_name)

    shared: dict[str, tuple[Key, list[str]]] = {}  # by heading

    def shared_heading(key: Key) -> str | None:
        types = types_by_key[key.owner, key.name]
        if len(types) < _MIN_TYPES_SHARING or shared.setdefault(f"`{key.name}`", (key, types))[0] != key:
            return None
        return f"`{key.name}`"

    def entry(variant: Variant) -> Iterator[str]:
        keys = type_keys[variant.name]
        yield f"## {variant.name}"
        yield variant.description
        if shared_keys := [key for key in keys if shared_heading(key)]:
            links = series(f"[`{key.name}`](#{anchor(f'TYPE.{key.name}')})" for key in shared_keys)
            yield f"It takes the shared {'keys' if len(shared_keys) > 1 else 'key'} {links}."
        yield note(variant)
        yield KeyList(variant.name, [key for key in keys if key not in shared_keys]).markdown(4)

    entries = [block for variant in variants for block in entry(variant)]
    rows = [(f"[`{variant.name}`](#{variant.name})", first_sentence(variant.description)) for variant in variants]
    return blocks(
        introduction(name),
        table(("Type", "What it is"), rows),
        *entries,
        "## Shared keys",
        "Several types take each of these keys. A type's entry above lists those that it takes.",
        KeyList("TYPE", [key for key, _ in shared.values()]).markdown(4),
    )
