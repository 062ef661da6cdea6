"""Fast forms of a few layers, for training on a CPU. Each stands beside its plain form, which everything else uses."""
