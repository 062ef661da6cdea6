"""The training loop, which is the same for every model family.

trainer          `Trainer`: phases, epochs, validation and checkpoints
metrics_logger   the progress bar, and the curves that go to MLflow
mlperf           runs the loop by MLPerf's protocol
mlperf_log       MLPerf's result file
"""
