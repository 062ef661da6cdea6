"""A model's embedding tables in training. Start at `model_tables`.

blocks            `Block`: a rectangle of a table
placement/        decides which rank or server holds each block
storage/          the vectors and optimizer state of a block, in memory or in sparse files
backends/         looks ids up and applies gradients: through torchrec, or by pull and push
preloaded         first vectors from a file
table             `EmbeddingTable`: one table, whose vectors follow their keys from one ZCH map to the next
oov_training      trains the out-of-vocabulary rows of ZCH tables
penalty           the default L2 penalty
id_counter        gives a rank the first events and counts of its ids in the global batch
model_tables      `ModelTables`: all tables of a model, and lookups through them
timeline_lookup   looks up rows together with their timelines' events
"""
