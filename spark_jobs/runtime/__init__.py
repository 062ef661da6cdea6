"""The Spark session, and Python functions as Spark tasks."""
