"""The command line. Imports are late throughout, so that --help and a slip in the file answer at once."""

import gc
import sys
from collections.abc import Callable

import typer

from recmill import environment
from recmill.cli import comparing, daily, forgetting, gates, scoring, semantic, starting, streaming

app = typer.Typer(
    help="From raw event logs to a registered recommendation model, from one pipeline file. Try: recmill demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
data_app = typer.Typer(help="Public data sets, each with an example pipeline.", no_args_is_help=True)
app.add_typer(data_app, name="data", rich_help_panel="Starting")


function: Callable[..., None]
for function in (starting.demo, starting.init, starting.check):
    app.command(rich_help_panel="Starting")(function)
for function in (
    daily.run,
    daily.fg,
    daily.train,
    daily.evaluate,
    streaming.stream,
    daily.status,
    daily.gc,
    forgetting.forget,
    daily.ui,
):
    app.command("eval" if function is daily.evaluate else None, rich_help_panel="Every day")(function)
for function in (gates.ready, gates.quality, gates.accept, gates.promote, gates.rollback, comparing.compare):
    app.command(rich_help_panel="Gates")(function)
for function in (scoring.predict, scoring.serve, scoring.score, scoring.export, scoring.refresh, scoring.shard_plan):
    app.command(rich_help_panel="Scoring")(function)
for function in (scoring.recommend, semantic.semantic_ids):
    app.command(rich_help_panel="Retrieval")(function)
data_app.command()(starting.get)


def main() -> None:
    gc.set_threshold(50_000)  # at Python's 700, seconds go to searching torch's and MLflow's modules for cycles
    try:
        app(prog_name="recmill")
    except environment.ShadowedPackage as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        from features.runtime.errors import print_traceback

        print_traceback()
        sys.exit(1)
