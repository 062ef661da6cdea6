"""Every model's AUC and speed on public data, as one table.

    python -m benchmarks.models DATA [TYPE ...] [--set train.seed=1]

DATA holds `movielens/`, `kuairand/` and `movietweetings/`, as `recmill data get` leaves them. Each model goes through
the shipped example with nothing changed but `model.type`. The logistic regressions share no code with recmill.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import quality
from features.columns.days import Days
from recmill import environment
from recmill.api import commands
from trainer.families.ranking import RANKING_MODELS
from trainer.tracking.connection import connected


@dataclass(frozen=True)
class Case:
    example: str
    columns: dict[str, str]
    """Each heading, with the run's metric."""
    day: str | None = None


SPEED = "rows_per_second"
CASES = {
    "movielens": Case(
        "movielens", {"MovieLens: validation": "validation_auc", "test": "auc", "rows/s": SPEED}, "2003-02-28"
    ),
    "kuairand": Case(
        "kuairand_tasks",
        {"KuaiRand: click": "auc/click", "long view": "auc/long_view", "like": "auc/like", "rows/s": SPEED},
    ),
    "movietweetings": Case("movietweetings_rates", {"MovieTweetings": "auc", "rows/s": SPEED}),
}


def measured(case: Case, data: Path, kinds: Sequence[str], overrides: Sequence[str]) -> dict[str, list[float]]:
    found, days = {}, Days.parse(case.day)
    with tempfile.TemporaryDirectory() as scratch:
        file = quality.beside_its_data(case.example, data, Path(scratch))
        commands.fg(commands.load(file, overrides), days)
        for kind in (kinds[0], *kinds):  # the first run only loads and compiles
            own = [f"model.type={kind}", "tracking.report=false", "train.score_days=false", *overrides]
            run_id = commands.train(pipeline := commands.load(file, own), days, restart=True)["run_id"]
            with connected(pipeline.tracking_uri) as client:
                curves = [client.get_metric_history(run_id, metric) for metric in case.columns.values()]
            # Validation has a point for each epoch, and the model is the best one's.
            found[kind] = [max(point.value for point in curve) for curve in curves]
    return found


def logistic(name: str, data: Path) -> list[str]:
    """On the ids alone, and the better of its two strengths."""
    if name == "kuairand":
        tasks = [quality.kuairand(data, None, label) for label in ("is_click", "long_view", "is_like")]
    else:
        tasks = [quality.movietweetings(data, None)] if name == "movietweetings" else []
    cells = [f"{max(quality.logistic_aucs(*task)):.4f}" for task in tasks]
    return cells + [""] * (len(CASES[name].columns) - len(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("types", nargs="*", default=list(RANKING_MODELS))
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    environment.silence_libraries()

    headings, baseline, lines = ["Model"], ["Logistic regression"], {kind: [f"`{kind}`"] for kind in options.types}
    for name, case in CASES.items():
        if not (folder := min(options.data.glob(f"{name}*"), default=None)):
            print(f"Skipping {name}: it has no folder.", file=sys.stderr)
            continue
        figures = measured(case, folder, options.types, options.set)
        headings, baseline = [*headings, *case.columns], [*baseline, *logistic(name, folder)]
        for column, metric in enumerate(case.columns.values()):
            best = max(own[column] for own in figures.values())
            for kind, own in figures.items():
                cell = f"{own[column] / 1000:.0f}k" if metric == SPEED else f"{own[column]:.4f}"
                lines[kind].append(f"**{cell}**" if own[column] == best else cell)
    for cells in (headings, ["---"] * len(headings), *lines.values(), baseline):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
