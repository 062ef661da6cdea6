"""`recmill serve`: scoring over HTTP."""
