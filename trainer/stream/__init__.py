"""`recmill stream`: goes on training a daily model from Kafka, and publishes what changes."""
