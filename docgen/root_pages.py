"""A MkDocs hook that puts the Markdown files of the repository's root into the site, and adapts their links.

README.md becomes a page that neither the navigation nor the search lists, so that its links are checked too.
"""

import logging
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

PAGE_BY_ROOT_FILE = {
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "development/contributing.md",
    "README.md": "repository-readme.md",
}
_NOT_SEARCHED = "---\nsearch: {exclude: true}\n---\n"
_CODE_OR_LINK = re.compile(
    r"```.*?```|`[^`\n]*`|(?P<image>!?)\[(?P<text>[^\[\]]*)\]\((?P<path>[^)#:\s]+)(?P<anchor>#[^)\s]*)?\)", re.DOTALL
)

log = logging.getLogger("mkdocs.hooks.root_pages")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds a page for each root file. It replaces the page of that name, which on GitHub points to the root file."""
    root = Path(config.config_file_path).parent
    for name, page in PAGE_BY_ROOT_FILE.items():
        content = _with_site_links(root, name)
        inclusion = InclusionLevel.INCLUDED
        if name == "README.md":
            content, inclusion = _NOT_SEARCHED + content, InclusionLevel.NOT_IN_NAV
        if pointer := files.get_file_from_path(page):
            files.remove(pointer)
        files.append(File.generated(config, page, content=content, inclusion=inclusion))
    return files


def _with_site_links(root: Path, name: str) -> str:
    """Returns a root file's text with links relative to its page. A link to a source file becomes plain text."""
    page_folder = posixpath.dirname(PAGE_BY_ROOT_FILE[name]) or "."

    def adapt(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        path = posixpath.normpath(match["path"])
        if path in PAGE_BY_ROOT_FILE or path.startswith("docs/"):
            target = posixpath.relpath(PAGE_BY_ROOT_FILE.get(path, path.removeprefix("docs/")), page_folder)
            return f"{match['image']}[{match['text']}]({target}{match['anchor'] or ''})"
        if not (root / path).exists():
            log.warning("%s links to %s, which does not exist.", name, path)
        return match["text"]

    return _CODE_OR_LINK.sub(adapt, (root / name).read_text(encoding="utf-8"))
