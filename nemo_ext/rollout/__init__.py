"""Sampling: the engines, their refit, and the episodes that they generate."""
