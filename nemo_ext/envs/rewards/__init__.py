"""Scores for answers: built-in functions and the user's own, summed by weight."""
