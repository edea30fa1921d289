"""Scores the policy's responses with built-in and user-defined reward functions, and sums the scores by weight."""
