"""Supplies the batches that a run trains on: episodes sampled from the policy, dataset rows, or recorded groups."""
