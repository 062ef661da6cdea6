"""Follows a page from top to bottom, as a reader would."""

import tempfile
from pathlib import Path

from tests.docs.fragments import write_merged
from tests.docs.pages import PageError, read_fences, write_titled_file
from tests.docs.shown_output import missing_lines
from tests.docs.terminal import Terminal


def run_page(page, folder):
    """Runs the page's fences in `folder`, and raises PageError for the first that fails or shows wrong output.

    Returns each fence of shown output with the real output. That is printed too, so `pytest -s` gives text to paste.
    """
    shown_and_real = []
    output = output_section = None
    with tempfile.TemporaryDirectory() as scratch, Terminal(folder, Path(scratch)) as terminal:
        for fence in read_fences(page):
            if "not checked" in fence.directives and not fence.title:
                continue
            if fence.language in ("text", "json") and not fence.title:
                if output is not None and fence.section == output_section:
                    real_output = output + terminal.background_output()
                    _compare(fence, real_output)
                    shown_and_real.append((fence, real_output))
                continue
            try:
                output, output_section = _run_fence(fence, terminal), fence.section
            except PageError as error:
                raise fence.error(error) from None
            if output:
                print(f"--- {fence.place}\n{output}")
    return shown_and_real


def _run_fence(fence, terminal):
    """Returns the output, or None if the fence is not a command."""
    if "not run" in fence.directives:
        return None
    if fence.title:
        write_titled_file(fence, terminal.folder)
    elif "apply" in fence.directives:
        path = terminal.folder / fence.directives["apply"]
        write_merged(path, fence.text, path)
    elif fence.is_shell:
        return terminal.run_shell(fence.text, int(fence.directives.get("exits", 0)))
    elif fence.language == "python":
        return terminal.run_python(fence.text)
    return None


def _compare(fence, output):
    if missing := missing_lines(fence.text, output):
        raise fence.error("\n".join(["the output lacks these lines:", *missing, "", "It is:", output]))
