"""Attention over the prefix tree, and the log-prob head."""
