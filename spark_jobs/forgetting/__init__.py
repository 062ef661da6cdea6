"""The part of `recmill forget` that removes ids from the store: rows, ZCH maps, point-in-time state and other files."""
