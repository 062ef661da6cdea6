"""Ranks, their collective operations, and copies between the host and a device."""
