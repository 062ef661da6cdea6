"""Progress and warnings for people, on stderr, which leaves stdout to results."""

from rich import progress
from rich.console import Console

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console.print(text)


def warn(text: str) -> None:
    console.print(f"Warning: {text}", style="yellow")


def progress_bar() -> progress.Progress:
    columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TaskProgressColumn())
    return progress.Progress(*columns, progress.TimeRemainingColumn(elapsed_when_finished=True), console=console)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
