"""Estimates of memory and time, made without a GPU or any weights."""
