"""`recmill init --from-tzrec`: converts a TorchEasyRec configuration, and accounts for every field of it."""
