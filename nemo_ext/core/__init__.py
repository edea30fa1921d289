"""The types that every other package shares: token sequences (trajectories), their per-token data, and errors."""
