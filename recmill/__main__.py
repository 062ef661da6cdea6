"""`python -m recmill`: the same as the `recmill` script."""

from recmill.cli import main

main()
