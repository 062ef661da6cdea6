"""The figures of docs/scaling.md.

    python -m benchmarks.hybrid quality data/kuairand    AUC with stale rows, beside synchronous training
    python -m benchmarks.hybrid delay                    speed by staleness, when servers answer late
    python -m benchmarks.hybrid large                    10 billion parameters in sparse files

The last needs 10 GB in the temporary folder, which must be on a disk.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.hybrid import large, staleness
from recmill.environment import silence_libraries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["quality", "delay", "large"])
    parser.add_argument("data", type=Path, nargs="?")
    options = parser.parse_args()
    if options.what == "quality" and not options.data:
        parser.error("quality needs the folder that `recmill data get kuairand` makes.")
    silence_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "quality":
            lines = staleness.quality(options.data, Path(scratch))
        else:
            lines = (staleness.delay if options.what == "delay" else large.measure)(Path(scratch))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
