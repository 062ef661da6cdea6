"""Holds a GPU's results against the CPU's, measures its speed, and writes a report.

    python -m benchmarks.gpu [PART …] [--device cpu] [--report FILE]

It exits with 1 if a comparison or a part fails, and with 2 if the device cannot be used.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.findings import Finding
from benchmarks.gpu.parts import PARTS, Worker, machine, run_part

LIMIT_SECONDS = 460


def section(title: str, findings: list[Finding]) -> str:
    """In Markdown. A traceback goes under the table."""
    rows = [f"| {each.status} | {each.name} | {each.detail.strip().splitlines()[-1]} |" for each in findings]
    details = [f"\n```\n{each.detail.strip()}\n```" for each in findings if "\n" in each.detail.strip()]
    return "\n".join([f"\n## {title}\n", "| Result | What | Detail |", "|---|---|---|", *rows, *details])


def check(names: Sequence[str], device: str, path: Path, worker: Worker) -> int:
    began, counts = time.monotonic(), Counter[str]()
    try:
        facts = worker.call(machine, (device,), LIMIT_SECONDS)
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
        for part in (PARTS[name] for name in names):
            part_began = time.monotonic()
            try:
                findings = worker.call(run_part, (part, device), began + LIMIT_SECONDS - part_began)
            except ChildProcessError as error:
                findings = [Finding("failed", "error", str(error))]
            if any(each.status == "failed" for each in findings):
                worker.stop()
            counts.update(each.status for each in findings)
            write(section(f"{part.title} ({time.monotonic() - part_began:.0f} s)", findings))
        totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "measured", "skipped"))
        write(f"\n{totals}, in {time.monotonic() - began:.0f} s.")
    print(f"The report is {path}.")
    return 1 if counts["failed"] else 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"By default all of: {', '.join(PARTS)}.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="On cpu, sizes are tiny.")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.md"))
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f'there is no part "{unknown[0]}". The parts are: {", ".join(PARTS)}.')
    worker = Worker()
    try:
        return check(options.parts or list(PARTS), options.device, options.report, worker)
    finally:
        worker.stop()


if __name__ == "__main__":
    sys.exit(main())
