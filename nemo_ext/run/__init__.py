"""The loop, a run's folder, and what each command does."""
