"""Decides which days a job builds, and why."""
