"""A small site with the real mkdocs.yml: the root's files are in it, and a broken link fails the build."""

import logging

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

from tests.support.paths import ROOT

FILES = {
    "mkdocs.yml": f"""
INHERIT: {ROOT / "mkdocs.yml"}
hooks: [{ROOT / "docgen/root_pages.py"}]
nav: [index.md, changelog.md, development/contributing.md]
""",
    "docs/index.md": "# Home\n\n## `train.batch_size` & more\n\n[Changes](changelog.md#first)",
    "docs/changelog.md": "[The real one](../CHANGELOG.md)",
    "README.md": "[Home](docs/index.md) [Changes](CHANGELOG.md#first) [Web](https://example.org/a.md)",
    "CHANGELOG.md": "# Changelog\n\n## First",
    "CONTRIBUTING.md": "[`Key`](docs/index.md#trainbatch_size--more), [the settings](mkdocs.yml), `x[0](y)`",
}


@pytest.fixture(autouse=True)
def enabled_logging():
    """A strict build counts logged warnings, and a command that an earlier test ran may have switched logging off."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.NOTSET)
    yield
    logging.disable(disabled_level)


def build_site(folder, additions=()):
    for name, text in (FILES | {name: f"{FILES.get(name, '')}\n\n{text}" for name, text in additions}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    build(load_config(str(folder / "mkdocs.yml")))
    return folder / "build/site"


def test_the_roots_files_are_pages_with_working_links(tmp_path):
    site = build_site(tmp_path)
    assert 'id="first"' in (site / "changelog.html").read_text()
    assert (
        '<a href="../index.html#trainbatch_size--more"><code>Key</code></a>, the settings, <code>x[0](y)</code>'
        in (site / "development/contributing.html").read_text()
    )
    assert "readme" not in (site / "search/search_index.json").read_text()


@pytest.mark.parametrize(
    "addition",
    [
        ("README.md", "[a](docs/gone.md)"),
        ("README.md", "[a](docs/index.md#gone)"),
        ("README.md", "![a](docs/gone.png)"),
        ("CONTRIBUTING.md", "[a](gone.py)"),
        ("docs/index.md", "[a](changelog.md#gone)"),
        ("docs/unlisted.md", "# Not in the navigation"),
    ],
    ids=" ".join,
)
def test_a_broken_link_or_an_unlisted_page_fails_the_build(tmp_path, addition):
    with pytest.raises(Abort, match="1 warnings in strict mode"):
        build_site(tmp_path, [addition])
