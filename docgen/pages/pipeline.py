"""The pages of the pipeline file: an overview, and a page for each top-level key."""

from docgen.inventory import top_level_keys
from docgen.keys import Key, keys_of
from docgen.pages.key_list import KeyList, path_of_items, section_introduction
from docgen.pages.markdown import blocks, first_sentence, introduction, table
from docgen.pages.values import type_and_default

_SEE_ALSO = {
    "features": "This page has the keys that the types share. [Feature types](../feature-types.md) has the others.",
    "model": "This page has the keys that the types share. [Model types](../model-types.md) has the others.",
    "labels": "See [Expressions](../expressions.md) for the SQL that a label is written in.",
    "source": "See [Input files](../input-files.md) for the formats, and [Expressions](../expressions.md) for `where`.",
}


def pipeline_pages() -> dict[str, str]:
    """Returns each page's text by its file name."""
    keys = top_level_keys()
    rows = [(f"[`{key.name}`]({key.name}.md)", _summary(key)) for key in keys]
    overview = introduction("pipeline").replace("{top-level keys}", table(("Key", "What it sets"), rows))
    return {"index.md": blocks(overview)} | {f"{key.name}.md": _key_page(key) for key in keys}


def _summary(key: Key) -> str:
    return first_sentence(key.description) + (" **Required.**" if key.required else "")


def _key_page(key: Key) -> str:
    nested = KeyList(path_of_items("", key), keys_of(key.section), key.section).markdown(2) if key.section else ""
    return blocks(
        f"# `{key.name}`", type_and_default(key), section_introduction(key), _SEE_ALSO.get(key.name, ""), nested
    )
