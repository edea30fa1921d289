"""Estimates of memory, made without a GPU or any weights."""
