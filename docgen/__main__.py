"""Writes the generated files, or with --check, fails if any of them is out of date."""

import argparse
import sys
from pathlib import Path

from docgen.generated_files import stale_files

ROOT = Path(__file__).parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m docgen", description=__doc__)
    parser.add_argument("--check", action="store_true", help="Write nothing.")
    only_check = parser.parse_args().check
    stale = stale_files(ROOT)
    if only_check and stale:
        sys.exit("These files are out of date. Run `make docs`, and commit them:\n  " + "\n  ".join(stale))
    for name, text in stale.items():
        if text is None:
            (ROOT / name).unlink()
        else:
            (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
            (ROOT / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
