"""Progress and warnings for people, on stderr, which leaves stdout to results."""

from typing import Any

from rich import progress
from rich.console import Console
from rich.text import Text

from features.runtime.errors import sanitize


class PlainConsole(Console):
    """Prints text as it is written, in a table's cells too, but for secrets and control characters."""

    def __init__(self, **options: Any) -> None:
        plain: dict[str, Any] = {"highlight": False, "markup": False, "emoji": False}
        super().__init__(**(plain | options))

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(sanitize(text), **options)


console = PlainConsole(stderr=True, soft_wrap=True)


def say(text: str) -> None:
    console.print(text)


def warn(text: str) -> None:
    console.print(f"Warning: {text}", style="yellow")


def progress_bar() -> progress.Progress:
    columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TaskProgressColumn())
    return progress.Progress(*columns, progress.TimeRemainingColumn(elapsed_when_finished=True), console=console)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
