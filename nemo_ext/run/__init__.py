"""A training run: its start-up checks and workers, the loop and its step, and the checkpoints and metrics in its
folder.
"""
