"""What the commands do, as Python functions that print their progress and return the command's JSON result.

`commands` starts the jobs of `spark_jobs` and `trainer`. The other modules are commands that use both packages.
"""
