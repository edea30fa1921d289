"""The mathematics of training: advantages, losses, the learning-rate schedule, and statistics for evaluation."""
