"""Sends weights to the inference replicas, and decides whether the trainer or the engines use the shared GPUs."""
