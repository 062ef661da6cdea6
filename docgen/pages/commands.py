"""The page of the command line, from the same texts as `--help`."""

import inspect
from collections.abc import Iterator
from typing import Any

from typer.main import get_command

from docgen.pages.markdown import anchor, blocks, first_sentence, introduction, table
from recmill.cli import app


def commands_page() -> str:
    commands_by_panel: dict[str, dict[str, Any]] = {}
    for panel, name, command in all_commands():
        commands_by_panel.setdefault(panel, {})[name] = command
    overview, entries = [], []
    for panel, commands in commands_by_panel.items():
        rows = [
            (f"[`{name}`](#{anchor(f'recmill {name}')})", first_sentence(command.help))
            for name, command in commands.items()
        ]
        overview.append(table((panel, "What it does"), rows))
        entries += [_entry(name, command) for name, command in commands.items()]
    return blocks(introduction("commands").replace("{commands}", blocks(*overview)), *entries)


def all_commands() -> Iterator[tuple[str, str, Any]]:
    """Yields each command with its panel in `--help` and its name, such as `train` or `data get`."""
    root: Any = get_command(app)
    for name, command in root.commands.items():
        for subname, subcommand in getattr(command, "commands", {"": command}).items():
            yield command.rich_help_panel, f"{name} {subname}".strip(), subcommand


def _entry(name: str, command: Any) -> str:
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    required = [parameter for parameter in command.params if parameter.required and parameter not in arguments]
    usage = " ".join(["recmill", name, *map(_spelling, arguments + required), "[OPTIONS]"])
    rows = [(f"`{_spelling(parameter)}`", _explanation(parameter)) for parameter in command.params]
    return blocks(
        f"## recmill {name}", f"`{usage}`", inspect.cleandoc(command.help), table(("Option", "Meaning"), rows)
    )


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = (parameter.metavar or parameter.name).upper().strip("[]")
        return name if parameter.required else f"[{name}]"
    names = ", ".join(parameter.opts)
    return names if parameter.is_flag else f"{names} {parameter.metavar or parameter.name.upper()}"


def _explanation(parameter: Any) -> str:
    sentences = [parameter.help or ""]
    if parameter.required:
        sentences.append("Required.")
    elif isinstance(parameter.show_default, str):
        sentences.append(f"Default: {parameter.show_default}.")
    elif parameter.default:
        sentences.append(f"Default: `{parameter.default}`.")
    if parameter.envvar:
        sentences.append(f"It can also be set in the environment variable `{parameter.envvar}`.")
    return " ".join(sentences)
