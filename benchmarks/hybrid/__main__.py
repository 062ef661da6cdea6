"""Measures parameter servers and tables in files. docs/results.md has the figures.

    python -m benchmarks.hybrid quality data/kuairand    AUC with stale rows, beside synchronous training
    python -m benchmarks.hybrid delay                    speed by staleness, when servers answer late
    python -m benchmarks.hybrid large                    10 billion parameters in sparse files

The last needs 10 GB in the temporary folder, which must be on a disk.
"""

import tempfile
from pathlib import Path

from benchmarks.common.command_line import new_parser
from benchmarks.hybrid import large, staleness
from recmill.environment import silence_libraries


def main() -> None:
    """Runs the measurement that the command line names, and prints its table."""
    parser = new_parser(__doc__)
    parser.add_argument("what", choices=["quality", "delay", "large"])
    parser.add_argument("data", type=Path, nargs="?")
    options = parser.parse_args()
    if options.what == "quality" and not options.data:
        parser.error("quality needs the folder that `recmill data get kuairand` makes.")
    silence_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "quality":
            lines = staleness.measure_quality(options.data, Path(scratch))
        elif options.what == "delay":
            lines = staleness.measure_delay(Path(scratch))
        else:
            lines = large.measure_large_tables(Path(scratch))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
