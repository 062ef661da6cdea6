"""Argument parsers for the benchmarks. It imports no library, as `make gpu-check` must start whatever is missing."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterable
from pathlib import Path


def new_parser(docstring: str | None) -> ArgumentParser:
    """Returns a parser whose --help shows a module's docstring as it is written."""
    return ArgumentParser(description=docstring, formatter_class=RawDescriptionHelpFormatter)


def public_data_parser(docstring: str | None, default_models: Iterable[str]) -> ArgumentParser:
    """Returns a parser of `DATA [MODEL ...] [--set KEY=VALUE]`, into `data`, `models` and `overrides`."""
    parser = new_parser(docstring)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=list(default_models))
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    return parser
