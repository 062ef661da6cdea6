"""Where the repository is, so that a test need not know its own depth in it."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
