"""batchbus up: a whole cluster on one machine."""
