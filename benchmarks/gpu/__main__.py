"""Compares a GPU's results with the CPU's, measures its speed, and writes a report.

    python -m benchmarks.gpu [PART …] [--device cpu] [--report FILE]

It exits with 1 if a comparison or a part fails, and with 2 if the device cannot be used.
"""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common.command_line import new_parser
from benchmarks.gpu.parts import PARTS, WorkerProcess, describe_machine, run_part
from benchmarks.gpu.results import CheckResult

TIME_LIMIT_SECONDS = 460


def report_section(title: str, results: list[CheckResult]) -> str:
    """Returns a part's results as a Markdown table, with any tracebacks under it."""
    rows = [f"| {result.status} | {result.name} | {result.detail.strip().splitlines()[-1]} |" for result in results]
    details = [f"\n```\n{result.detail.strip()}\n```" for result in results if "\n" in result.detail.strip()]
    return "\n".join([f"\n## {title}\n", "| Result | What | Detail |", "|---|---|---|", *rows, *details])


def run_check(names: Sequence[str], device: str, path: Path, worker: WorkerProcess) -> int:
    """Runs the named parts, writes the report to `path` and to the terminal as it goes, and returns the exit status."""
    began, counts = time.monotonic(), Counter[str]()
    try:
        facts = worker.call(describe_machine, (device,), TIME_LIMIT_SECONDS)
    except ChildProcessError as error:
        print(f"torch cannot use {device}: {error}\nTo check without a GPU, give --device cpu.", file=sys.stderr)
        return 2
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as report:

        def write(text: str) -> None:
            for file in (sys.stdout, report):
                print(text, file=file, flush=True)

        write(f"# GPU check on {device}\n\nAll data is simulated. An error is |device - CPU| / |CPU|.\n")
        write("\n".join(f"- {name}: {value}" for name, value in facts.items()))
        for name in names:
            part, part_began = PARTS[name], time.monotonic()
            try:
                results = worker.call(run_part, (part, device), began + TIME_LIMIT_SECONDS - part_began)
            except ChildProcessError as error:
                results = [CheckResult("failed", "error", str(error))]
            if any(result.status == "failed" for result in results):
                worker.stop()  # a CUDA error would spoil every later call in that process
            counts.update(result.status for result in results)
            write(report_section(f"{part.title} ({time.monotonic() - part_began:.0f} s)", results))
        totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "measured", "skipped"))
        write(f"\n{totals}, in {time.monotonic() - began:.0f} s.")
    print(f"The report is {path}.")
    return 1 if counts["failed"] else 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the check that the command line asks for, and returns the exit status."""
    parser = new_parser(__doc__)

    parser.add_argument("parts", nargs="*", metavar="PART", help=f"By default all of: {', '.join(PARTS)}.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="On cpu, sizes are tiny.")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.md"))
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f'there is no part "{unknown[0]}". The parts are: {", ".join(PARTS)}.')
    worker = WorkerProcess()
    try:
        return run_check(options.parts or list(PARTS), options.device, options.report, worker)
    finally:
        worker.stop()


if __name__ == "__main__":
    sys.exit(main())
