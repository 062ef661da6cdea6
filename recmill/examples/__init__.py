"""Example pipeline files, and the data that they run on: public downloads, simulations and a mock Kafka broker."""
