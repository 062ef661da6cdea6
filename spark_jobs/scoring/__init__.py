"""`recmill score`: scores stored days on Spark."""
