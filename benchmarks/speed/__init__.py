"""`make bench`: each stage of recmill beside the usual way of doing it."""
