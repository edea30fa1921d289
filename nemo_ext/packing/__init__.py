"""Trajectories become prefix trees, and trees become micro-batches balanced over ranks."""
