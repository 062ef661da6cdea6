"""Measurements. docs/benchmarks.md and docs/performance.md have their results."""
