"""Converts NeMo-RL and verl configurations into nemo-ext recipes, and reports what could not be carried over.

Throughout this package, `theirs` holds the other framework's settings, and `ours` the recipe and report being built.
"""
