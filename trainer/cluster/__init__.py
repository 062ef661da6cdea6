"""Training on Ray: embedding servers, remote readers, and the trainers that use them. Start at `supervisor`.

connection      joins a Ray cluster, or starts one on this machine
actors          starts actors, and finds those that are lost
wire            the format in which vectors and gradients travel
server          `EmbeddingServer`: an actor that holds shards of the tables
server_client   a trainer's side of the servers
readers         Ray tasks that read the store for the trainers
context         `RayContext`: how a training job reaches servers and readers
trainer_actor   an actor that runs one rank
supervisor      starts all actors, and restarts them when one is lost
"""
