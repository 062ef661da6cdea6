"""The models' share of `recmill forget`."""
