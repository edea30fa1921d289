"""The training loop, its set-up, and the checkpoints and metrics in a run's folder."""
