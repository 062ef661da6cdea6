"""Commands that inspect and clean the store and the registry: status, gc, forget and ui."""

from typing import Annotated

import typer

from recmill.api import commands
from recmill.cli.execution import running_command
from recmill.cli.options import DryRun, End, Json, Master, Overrides, PipelinePath, Start, Verbose, parse_days


def status(
    file: PipelinePath,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="Show only this day.")] = None,
    start: Start = None,
    end: End = None,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show the days in the store, the ZCH tables, feature statistics and the models.

    For each day it shows the number of rows and the day's state. For the newest day, or the one given with
    `--date`, it adds how full each ZCH table is, and each feature's null rate and drift. It reads only metadata.

    For example:

    ```sh
    recmill status pipeline.yaml
    ```

    With `--json`, it prints `store`, `days`, `day`, `tables`, `features`, `writer`, `checkpoints`, `version` and
    `champion`.
    """
    with running_command(as_json, verbose) as result:
        pipeline = commands.load_pipeline(file, overrides)
        days = parse_days(date, start, end)
        from recmill.api.status import store_status
        from recmill.cli.views.status import show_status

        result.update(store_status(pipeline, days))
        if not as_json:
            show_status(result, pipeline, every_day=bool(days))


def gc(file: PipelinePath, dry_run: DryRun = False, overrides: Overrides = None, as_json: Json = False) -> None:
    """Delete old days, checkpoints and model versions, and the files of interrupted jobs.

    The pipeline file's `retention` section says how much to keep. Without it, only files that nothing refers to are
    deleted. Whatever training or a rollback still needs is always kept.

    For example:

    ```sh
    recmill gc pipeline.yaml --dry-run
    ```

    With `--json`, it prints `files`, `bytes`, `expired_days`, `expired_maps`, `expired_versions`,
    `unregistered_models` and `kept_for`.
    """
    with running_command(as_json) as result:
        pipeline = commands.load_pipeline(file, overrides)
        from recmill.api.gc import collect_garbage

        result.update(collect_garbage(pipeline, dry_run))


def forget(
    file: PipelinePath,
    feature: Annotated[
        str,
        typer.Option(metavar="NAME", help="The ZCH feature that the ids belong to, such as user.", show_default=False),
    ],
    ids: Annotated[
        str,
        typer.Option(
            metavar="FILE",
            help="A file with one id on each line, or a table with the feature's column.",
            show_default=False,
        ),
    ],
    dry_run: DryRun = False,
    master: Master = "local[*]",
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Permanently delete some users' data from the store and from the champion.

    It removes their rows, ZCH map entries, embeddings and point-in-time state, and registers a copy of the champion
    without them. Later builds drop their events. It prints what it removed and what remains, such as older model
    versions.

    This cannot be undone, so try `--dry-run` first. Let training and scoring jobs end before you run it.

    For example:

    ```sh
    recmill forget pipeline.yaml --feature user --ids ids.txt --dry-run
    ```

    With `--json`, it prints `ids`, `not_found`, `removed`, `champion`, `older_versions` and `remains`.
    """
    with running_command(as_json, verbose) as result:
        pipeline = commands.load_pipeline(file, overrides)
        from recmill.api.forget import forget_ids

        result.update(forget_ids(pipeline, feature, ids, dry_run, master, verbose))


def ui(
    file: PipelinePath,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 5000,
    overrides: Overrides = None,
) -> None:
    """Start MLflow's web interface for the pipeline's runs and models.

    It listens on 127.0.0.1, and runs until you stop it.

    For example:

    ```sh
    recmill ui pipeline.yaml
    ```
    """
    with running_command():
        commands.ui(commands.load_pipeline(file, overrides), port)
