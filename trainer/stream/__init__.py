"""`recmill stream`: keeps training a daily model on events from Kafka, and publishes the changes as deltas.

Messages are processed a chunk at a time: a few thousand rows, which are the same on every rank. Lowest layer first:

- `dead_letter`: sets aside the messages that cannot be used.
- `reading`: from Kafka to chunks of raw rows. `featurizing`: from raw rows to features and labels.
- `daily_model`: the registered version that the stream starts from. `checkpoint`: reads the stream's own checkpoints.
- `publishing`: the gate for deltas, their upload, and the metrics. `training`: ZCH admission, training steps, saving.
- `loop`: the main loop on one daily model. `job`: sets the loop up, and again for each new champion.
"""
