"""Decides which days a job builds, why, and in which passes. These are pure functions, which need no Spark."""
