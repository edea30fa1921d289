"""Converts verl's launch scripts and lists of Hydra overrides into nemo-ext recipes."""
