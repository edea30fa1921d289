"""Takes weights from the trainer to the replicas, and decides who holds the GPUs."""
