"""The store's share of `recmill forget`."""
