"""Compute kernels: attention and Gated DeltaNet over a prefix tree, log-probs from the LM head, and the RL loss."""
