"""Commands that decide which days are trained on, and which model version serves."""

from pathlib import Path
from typing import Annotated

import typer

from recmill.api import commands
from recmill.cli.execution import running_command
from recmill.cli.options import End, Json, Overrides, PipelinePath, Start, Verbose, parse_days

EXIT_NOT_PASSED = 3
COMPARED_MODEL_HELP = (
    "A pipeline file, which stands for its champion (add @3 or @latest for another version), "
    "an MLflow model URI, or an exported folder."
)


def ready(
    file: PipelinePath,
    date: Annotated[str, typer.Option(metavar="YYYY-MM-DD", help="The day to look for.", show_default=False)],
    marker: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The file that marks a folder as complete.", show_default="ready.marker"),
    ] = None,
    settle: Annotated[
        float,
        typer.Option(min=0, metavar="MINUTES", help="Without a marker, how long the files must have been unchanged."),
    ] = 0,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Tell whether a day's raw data has arrived completely.

    It exits with 3 if it has not, so a scheduler can poll it. A day that is listed in `source.gaps` exits with 0.

    For example:

    ```sh
    recmill ready pipeline.yaml --date 2025-03-15 --marker _SUCCESS
    ```

    With `--json`, it prints `day`, `state` (`ready`, `waiting` or `gap`), `reason` and `scripts` (the folder of the
    scripts for spark-submit).
    """
    with running_command(as_json) as result:
        pipeline = commands.load_pipeline(file, overrides)
        day = parse_days(date).start
        from recmill.api.readiness import readiness

        assert day
        result.update(readiness(pipeline.data, day, marker, settle))
    raise typer.Exit(EXIT_NOT_PASSED if result["state"] == "waiting" else 0)


def quality(
    file: PipelinePath,
    date: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The day to check.", show_default="the newest")
    ] = None,
    start: Start = None,
    end: End = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run the quality gate: compare a built day with the days before it.

    It compares the number of rows, the labels, null rates, out-of-vocabulary ids and drift against the limits in
    the `quality` section. If a day fails, it is marked as broken and the command exits with 3. Training does not
    use a broken day until it is rebuilt or accepted.

    For example:

    ```sh
    recmill quality pipeline.yaml --date 2025-03-14
    ```

    With `--json`, it prints `passed` and `days`.
    """
    with running_command(as_json) as result:
        pipeline = commands.load_pipeline(file, overrides)
        days = parse_days(date, start, end)
        from recmill.api.day_quality import check_quality

        result.update(check_quality(pipeline, days))
    raise typer.Exit(0 if result["passed"] else EXIT_NOT_PASSED)


def accept(
    file: PipelinePath,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The day to accept.")] = None,
    start: Start = None,
    end: End = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Allow training on a day that failed the quality gate, or that a rollback excluded.

    Use it when you have looked at the day and its data is right, as after a real rise in traffic.

    For example:

    ```sh
    recmill accept pipeline.yaml --date 2025-03-14
    ```

    With `--json`, it prints `days`.
    """
    with running_command(as_json) as result:
        pipeline = commands.load_pipeline(file, overrides)
        days = parse_days(date, start, end)
        from recmill.api import day_quality

        result.update(day_quality.accept(pipeline.data, days))


def promote(
    file: PipelinePath,
    force: Annotated[bool, typer.Option("--force", help="Promote the version even if it fails the gate.")] = False,
    scheduled: Annotated[
        bool, typer.Option("--scheduled", help="For schedulers: succeed if there is no version yet.")
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make the newest model version the champion, if it passes the promotion gate.

    The champion is the version that is served: it has the MLflow alias `champion`. The gate compares the two
    versions on rows that neither has trained on, by the rules in the `promote` section. If the new version fails,
    the champion stays and the command still exits with 0.

    For example:

    ```sh
    recmill promote pipeline.yaml
    ```

    With `--json`, it prints `promoted`, `reason`, `version`, `champion`, `auc`, `champion_auc`, `rows`, `held` (the
    broken days that hold up training) and `alert`.
    """
    with running_command(as_json, verbose) as result:
        result.update(commands.promote(commands.load_pipeline(file, overrides), force, scheduled))


def rollback(
    file: PipelinePath,
    to: Annotated[
        int | None,
        typer.Option(min=1, metavar="VERSION", help="The version to restore.", show_default="the previous champion"),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DAYS",
            help="Days not to train on again, as in 2025-03-04,2025-03-07..2025-03-09. Without --to, it "
            "restores the last champion from before these days.",
        ),
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make an earlier model version the champion again, and rewind training to its checkpoint.

    A running server switches to that version. The next `recmill train` trains on the later days again, so rebuild
    or `--exclude` the bad ones. Stop any training job first.

    For example:

    ```sh
    recmill rollback pipeline.yaml
    recmill rollback pipeline.yaml --to 12 --exclude 2025-03-10
    ```

    With `--json`, it prints `champion`, `replaced`, `checkpoint` and `excluded`.
    """
    with running_command(as_json, verbose) as result:
        result.update(commands.rollback(commands.load_pipeline(file, overrides), to, exclude or ()))


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=COMPARED_MODEL_HELP, show_default=False)],
    b: Annotated[str, typer.Argument(metavar="B", help="The other model, in the same forms.", show_default=False)],
    pipeline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The pipeline whose store has the rows.", show_default="A's or B's"),
    ] = None,
    slices: Annotated[
        list[str] | None,
        typer.Option(
            "--slice", metavar="NAME", help="Also compare by each value of this feature.", show_default="metrics.slices"
        ),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The id whose rows are resampled together, such as user.",
            show_default="metrics.group_by",
        ),
    ] = None,
    date: Annotated[
        str | None,
        typer.Option(metavar="YYYY-MM-DD", help="Compare on this day only."),
    ] = None,
    start: Start = None,
    end: End = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compare two models on rows that neither has trained on.

    It prints each metric for both models, with the difference and its 95% confidence interval.

    For example:

    ```sh
    recmill compare pipeline.yaml trial.yaml --slice device
    recmill compare pipeline.yaml@3 pipeline.yaml@latest
    ```

    With `--json`, it prints `a`, `b`, `days`, `rows`, their `unit`, `metrics` (each with `a`, `b`, `difference`,
    `low` and `high`) and `slices`.
    """
    with running_command(as_json, verbose) as result:
        from recmill.api.compare import compare_models
        from recmill.cli.views.metrics import show_comparison

        result.update(compare_models(a, b, parse_days(date, start, end), pipeline, slices or (), group))
        if not as_json:
            show_comparison(result)
