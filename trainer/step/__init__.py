"""One training step, which daily training and the stream share.

train_step   `TrainStep`: lookup, the objective's loss, all-reduce, clipping and updates
optimizers   the dense model's optimizers, by parameter group
compiling    `torch.compile` and TF32 for the dense model
devices      chooses the device, and measures its memory
"""
