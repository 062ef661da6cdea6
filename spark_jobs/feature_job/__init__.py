"""`recmill fg`: runs the stages over the planned days, and commits them."""
