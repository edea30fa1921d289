"""Saves, verifies, resumes from and exports a run's checkpoints, and manages the other files in the run folder."""
