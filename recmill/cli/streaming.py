"""The command that trains from Kafka."""

import signal
from typing import Annotated

import typer

from recmill import commands
from recmill.cli.frame import File, Json, Nproc, Set, Verbose, command

FROM = "model (where its data ends), earliest, latest, a time, or offsets such as 0:1200,1:980."


def stream(
    file: File,
    start: Annotated[
        str | None, typer.Option("--from", metavar="PLACE", help=FROM, show_default="stream.start")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Drop the stream's checkpoint and deltas.")] = False,
    until_caught_up: Annotated[bool, typer.Option("--until-caught-up", help="Stop once Kafka has no more.")] = False,
    nproc: Nproc = 1,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Go on training the champion from Kafka, and publish deltas for its servers."""
    with command(as_json, verbose) as result:
        # Ctrl-C saves the work, as SIGTERM does.
        before = signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
        try:
            result |= commands.stream(commands.load(file, overrides), start, restart, until_caught_up, nproc)
        finally:
            signal.signal(signal.SIGINT, before)
