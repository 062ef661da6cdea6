"""Checks a page without running it: its YAML is validated, its commands are parsed and its Python is compiled."""

import re
import runpy
import shlex
from contextlib import chdir
from functools import cache

import typer.main

from features.runtime.errors import RecmillError
from recmill.api.commands import load_pipeline
from recmill.cli import app
from recmill.examples.pipeline_files import copy_example_pipeline
from tests.docs.fragments import parse_yaml, write_merged
from tests.docs.pages import PageError, inline_code, read_fences, write_titled_file
from tests.support.paths import ROOT

AirflowSettings = runpy.run_path(str(ROOT / "airflow_dags/recmill_airflow/settings.py"))["Settings"]
HERE_DOCUMENT = re.compile(r"<<-? ?['\"]?(\w+)['\"]?(.*\n)(?:.*\n)*?\s*\1$", re.MULTILINE)
WORDS_BEFORE_A_COMMAND = re.compile(r"\w+=.*|do|then|else|if|while|until|time|!", re.DOTALL)


def validate_page(page, folder):
    """Raises PageError for the page's first mistake. The page's files are written in `folder`."""
    fences = read_fences(page)
    pipeline_path = copy_example_pipeline("shop", folder)
    copy_example_pipeline("shop_retrieval", folder)
    for fence in fences:
        if fence.title and fence.language != "yaml":  # a page may name its Python file before it shows it
            write_titled_file(fence, folder)
    for fence in fences:
        if "not checked" in fence.directives:
            continue
        try:
            if fence.language == "yaml":
                pipeline_path = _validate_yaml(fence, folder, pipeline_path)
            elif fence.language == "python":
                compile(fence.text, fence.place, "exec")
            elif fence.is_shell:
                for arguments in recmill_commands(fence.text):
                    _parse_command(arguments)
        except (RecmillError, PageError, SyntaxError, ValueError) as error:
            raise fence.error(error) from None
    for code in inline_code(page):
        if re.match(r"recmill [a-z]", code):
            _check_names(code, page)


def _validate_yaml(fence, folder, pipeline_path):
    """Returns the pipeline file that later fragments are merged over."""
    content = parse_yaml(fence.text)
    if fence.title:
        path = pipeline_path = write_titled_file(fence, folder)
    elif "name" in content and content.keys() & {"source", "features_from"}:
        path = pipeline_path = folder / "untitled.yaml"
        path.write_text(fence.text)
    else:
        applied_to = fence.directives.get("apply")
        base_name = fence.directives.get("over") or applied_to
        base_path = _find_pipeline(base_name, folder) if base_name else pipeline_path
        path = write_merged(base_path, fence.text, folder / (applied_to or "fragment.yaml"))
    with chdir(folder):
        load_pipeline(path)
    AirflowSettings.read(path)
    return pipeline_path


def _find_pipeline(name, folder):
    for path in (folder / name, ROOT / "recmill" / "examples" / f"{name}.yaml"):
        if path.is_file():
            return path
    raise PageError(f"the page has not shown {name}. Name the example that it is: <!-- over: EXAMPLE -->")


def recmill_commands(script):
    """The arguments of each `recmill` command in a shell script."""
    script = HERE_DOCUMENT.sub(r"\2", script).replace("\\\n", " ")
    script = re.sub(r"(^|\s)#[^\n]*", "", script)
    lexer = shlex.shlex(script + "\n", posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace = " \t"
    lexer.whitespace_split = True
    lexer.commenters = ""
    commands = []
    words = []
    for word in lexer:
        if word and not word.strip("();<>|&\n"):
            if words[:1] == ["recmill"]:
                redirects_stderr = word.startswith(">") and words[-1] == "2"
                commands.append(words[1:-1] if redirects_stderr else words[1:])
            words = []
        elif words or not WORDS_BEFORE_A_COMMAND.fullmatch(word):
            words.append(word)
    return commands


@cache
def _command_line():
    return typer.main.get_command(app)


def _find_command(arguments):
    """Returns the subcommand that the arguments name, and the arguments after its name."""
    command = _command_line()
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        if arguments[0] not in command.commands:
            raise PageError(f'there is no command "{arguments[0]}".')
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def _parse_command(arguments):
    command, remaining = _find_command(arguments)
    if "--help" in remaining:
        return
    try:
        command.make_context("recmill", list(remaining))
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer does not export the class of its usage errors
            raise
        raise PageError(f"recmill {shlex.join(arguments)}: {error.format_message()}") from None


def _check_names(code, page):
    """A command in prose may lack its arguments, so only the names of the command and its options are checked."""
    try:
        command, remaining = _find_command(code.split()[1:])
    except PageError as error:
        raise PageError(f"{page.name}: `{code}`: {error}") from None
    options = {"--help", *(name for parameter in command.params for name in parameter.opts)}
    for word in remaining:
        if word.startswith("--") and word.partition("=")[0] not in options:
            raise PageError(f"{page.name}: `{code}`: there is no option {word}.")
