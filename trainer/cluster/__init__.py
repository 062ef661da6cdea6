"""Training on Ray: embedding servers, remote readers, and the trainers that use them."""
