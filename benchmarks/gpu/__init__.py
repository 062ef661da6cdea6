"""`make gpu-check`: compares a GPU's results with the CPU's, and measures its speed.

docs/how-to/check-a-gpu.md describes it.

Nothing here may need Spark or MLflow, and `__main__` and `parts` import no library at all until a part runs.

    results    the lines of the report
    measuring  relative errors, times and synchronizations
    simulated  pipelines and batches that need no store
    attention  the parts that check HSTU's attention
    training   the parts that check training steps
    serving    the parts that check sharded serving
    parts      the list of parts, and the process that runs them
    __main__   the command line and the report
"""
