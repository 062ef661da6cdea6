"""Models. Each is a plain single-device module in a file of its own, which is imported when it is used."""
