"""Finds the manual's hand-written pages, and reads their code fences.

test_pages.py validates every page and runs each how-to in an empty folder. To try one page:

    pytest tests/docs -k backfill

What a fence means:

- A fence with a title, such as ```yaml title="pipeline.yaml"```, writes that file in the current folder.
- A `yaml` fence without a title is a whole pipeline file if it has `name` and `source` or `features_from`. Otherwise
  it is a fragment. A fragment is merged over the page's last whole pipeline file, or else the simulated shop's, and
  validated. Mappings merge key by key, `null` removes a key, and a mapping with another `type` replaces the old one.
- An `sh` fence is run by bash, and every command must exit with 0. The folder and exported variables carry over to the
  next fence. `recmill serve … &` returns once the server answers, `kill` stops it, and so does the end of the page.
  Ports on localhost are replaced by free ones. Nothing is downloaded.
- A `python` fence without a title is run. A page's fences share their variables.
- A `text` or `json` fence after an `sh` or `python` fence, under the same heading, is its output. Each line must occur
  in the real output. Numbers and spacing may differ, and `…` stands for any text.

Comments on the lines before a fence change that:

    <!-- apply: pipeline.yaml -->   merges the fragment into that file, for the fences that follow
    <!-- over: shop_retrieval -->   validates it over that file of the page, or that example of recmill/examples
    <!-- exits: 3 -->               one command of the fence exits with this code, and the others with 0
    <!-- not run: the reason -->    its commands are only parsed, and its Python only compiled
    <!-- not checked: the reason -->  the YAML is not a pipeline file, or the text is not output
"""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support.paths import ROOT

DOCS = ROOT / "docs"
GENERATED = ("reference/commands.md", "reference/python.md", "reference/*-types.md", "reference/pipeline/*.md")
SHELL_LANGUAGES = ("sh", "bash", "shell")


class PageError(AssertionError):
    """A page says something that the program does not do."""


@dataclass(frozen=True)
class Fence:
    """A fenced block of code. `place` is its page and line, and `section` counts the headings above it."""

    place: str
    section: int
    language: str
    title: str | None
    text: str
    directives: dict[str, str]

    @property
    def is_shell(self):
        return self.language in SHELL_LANGUAGES and not self.title

    def error(self, problem):
        return PageError(f"{self.place}: {problem}")


def how_to_pages():
    return sorted(DOCS.glob("how-to/*.md"))


def hand_written_pages():
    top_level = [DOCS / f"{name}.md" for name in ("index", "install", "tutorial", "results")]
    pages = [ROOT / "README.md", *filter(Path.exists, top_level), *sorted(DOCS.glob("*/**/*.md"))]
    return [page for page in pages if not any(map(page.match, GENERATED))]


def read_fences(page):
    """The page's fences in order, each with the directives of the comments just before it."""
    fences = []
    directives = {}
    section = 0
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "html_block":
            directives |= dict(re.findall(r"<!-- ([a-z ]+): (.*?) -->", token.content, re.DOTALL))
            continue
        if token.type == "heading_open":
            section += 1
        elif token.type == "fence":
            title = re.search(r'title="(.+?)"', token.info)
            place = f"{page.name}, line {token.map[0] + 1}"
            language = token.info.partition(" ")[0]
            fences.append(Fence(place, section, language, title and title[1], token.content, directives))
        directives = {}
    return fences


def inline_code(page):
    """The text of each `code span` in the page's prose and tables."""
    tokens = MarkdownIt().enable("table").parse(page.read_text())
    return [child.content for token in tokens for child in token.children or () if child.type == "code_inline"]


def write_titled_file(fence, folder):
    path = folder / fence.title
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(fence.text)
    return path
