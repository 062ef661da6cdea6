"""Prints commands' results as tables for people. Each module takes the dict that `--json` would print."""
