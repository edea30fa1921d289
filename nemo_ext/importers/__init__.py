"""Translates other trainers' recipes into ours, and reports what could not be carried over."""
