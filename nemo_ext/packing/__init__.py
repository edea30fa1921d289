"""Packs trajectories into micro-batches, and balances those over the trainer's ranks.

A micro-batch, called a pack, is one flat token sequence. It is laid out as a prefix tree, so that a prompt shared by
several trajectories is computed once.
"""
